"""An ONNX file comes back from `nebula export` as the same graph with trained weights."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import mlp
from harness import checkpoint, nebula, read_lines
from nebula.export import widening


def weights(file):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(file).graph.initializer}


def assert_scores_as_reported(out, data, tolerance=1e-4):
    reported = read_lines(out / "eval.jsonl")[-1]["loss"]
    assert mlp.score(out / "model/model.onnx", data)["loss"] == pytest.approx(reported, tolerance)


def test_steps_and_mistakes(mlp_job, tmp_path):
    run, other, out = tmp_path / "run", tmp_path / "other", tmp_path / "out"
    nebula("train", mlp_job, "--out", run)
    home, rented = run / "clouds/home", run / "clouds/rented"

    nebula("export", mlp_job, home, rented, "--out", out)
    assert (out / "model/model.onnx").read_bytes() == (run / "model/model.onnx").read_bytes()
    assert onnx.load(out / "model/model.onnx").graph.node == mlp.build().graph.node
    nebula("export", mlp_job, run, "--out", out, "--step", 30)
    np.testing.assert_equal(weights(out / "model/model.onnx"), checkpoint(run, 30, "weights"))

    def refusal(*arguments):
        return nebula("export", mlp_job, *arguments, "--out", out, status=2).stderr

    assert "30, 40" in refusal(run, "--step", 7)
    assert 'cloud "rented" are missing' in refusal(home)
    assert "has no checkpoint" in refusal(home, tmp_path)
    nebula("train", mlp_job, "--out", other, "--set=train.seed=1")
    assert "different jobs" in refusal(home, other / "clouds/rented")
    assert "holds another model" in refusal(other)
    renamed = mlp.build()
    renamed.graph.initializer[0].name = renamed.graph.node[1].input[1] = "renamed"
    onnx.save(renamed, tmp_path / "model.onnx")
    assert "has changed since the run began" in refusal(run)


def test_external_data_behind_a_symbolic_link(mlp_job, tmp_path):
    """The hub's cache is laid out so. One layer is frozen, and so is copied as it was."""
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 100}
    onnx.save(mlp.build(), tmp_path / "model.onnx", **options)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "weights").rename(tmp_path / "blobs/0")
    (tmp_path / "weights").symlink_to("blobs/0")
    out = tmp_path / "out"
    nebula("train", mlp_job, "--out", out, "--set=model.freeze=layer1.*")

    assert (out / "model/model.onnx.data").is_file()
    assert_scores_as_reported(out, tmp_path / "eval.safetensors")
    frozen = numpy_helper.to_array(mlp.build().graph.initializer[2])
    np.testing.assert_equal(weights(out / "model/model.onnx")["layer1.weight"], frozen)

    (tmp_path / "blobs/0").write_bytes(bytes((tmp_path / "blobs/0").stat().st_size))
    result = nebula("train", mlp_job, "--out", out, "--set=model.freeze=layer1.*", status=2)
    assert "another job" in result.stderr


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_keeps_small_updates(mlp_job, tmp_path, dtype):
    source = mlp.build(dtype)
    onnx.save(source, tmp_path / "model.onnx")
    out = tmp_path / "out"
    nebula("train", mlp_job, "--out", out, "--set=train.learning_rate=2e-5")
    np.testing.assert_equal(weights(out / "model/model.onnx"), checkpoint(out, 40, "weights"))
    assert_scores_as_reported(out, tmp_path / "eval.safetensors", tolerance=1e-6)


def test_half_precision_keeps_the_types_of_inputs_and_outputs():
    def port(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, [2])

    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Add", ["x", "y"], ["z"])]
    graph = helper.make_graph(nodes, "g", [port("x")], [port("y"), port("z")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    widening.widen_types(model)
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    assert {value.type.tensor_type.elem_type for value in inferred.value_info} == {1}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    y, z = session.run(None, {"x": np.float16([1, 2])})
    assert (y.dtype, y.tolist(), z.tolist()) == (np.float16, [-1, -2], [0, 0])


def test_merged_initializers_come_back_apart(mlp_job, tmp_path):
    model = mlp.build()
    del model.graph.initializer[5]
    model.graph.node.insert(0, helper.make_node("Identity", ["layer1.bias"], ["layer2.bias"]))
    onnx.save(model, tmp_path / "model.onnx")
    out = tmp_path / "out"
    assert "layer2.bias" in nebula("train", mlp_job, "--out", out).stderr
    trained = weights(out / "model/model.onnx")
    assert not np.array_equal(trained["layer1.bias"], trained["layer2.bias"])
    assert_scores_as_reported(out, tmp_path / "eval.safetensors")
