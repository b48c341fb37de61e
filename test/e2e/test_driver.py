"""Every kind of job takes one path through the registered passes, and the plan tells the truth."""

import json
import re
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file, save_file

import mlp
from harness import settings, tool, write_job


def run(name, *arguments, status=0, **options):
    result = subprocess.run([tool(name), *arguments], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    return result


def data_parallel(job):
    names = ["home", "rented"]
    return write_job(
        job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data=[{"name": name, "cloud": name, "train": "train.safetensors"} for name in names],
        train={"strategy": "data", "batch_size": 8, "steps": 1},
        cloud=[{"name": name, "speed": 1} for name in names],
        link=[{"between": names}],
    )


def streams(job):
    """The perceptron hands its rows on to a copy of itself."""
    first = mlp.build()
    for name, kind, shape in [
        ("x", TensorProto.FLOAT, ["batch", mlp.FEATURES]),
        ("labels", TensorProto.INT64, ["batch"]),
    ]:
        first.graph.node.append(helper.make_node("Identity", [name], [f"next_{name}"]))
        first.graph.output.append(helper.make_tensor_value_info(f"next_{name}", kind, shape))
    first.graph.input.append(helper.make_tensor_value_info("labels", TensorProto.INT64, ["batch"]))
    first.graph.node.append(
        helper.make_node(
            "SoftmaxCrossEntropyLoss", ["logits", "labels"], ["rows"], reduction="none"
        )
    )
    first.graph.output.append(helper.make_tensor_value_info("rows", TensorProto.FLOAT, ["batch"]))
    onnx.save(first, job.with_name("first.onnx"))
    return write_job(
        job,
        model=[
            {
                "name": "a",
                "source": "first.onnx",
                "cloud": "home",
                "data": "d",
                "loss": "output:rows",
            },
            {"name": "b", "source": "model.onnx", "cloud": "rented", "loss": "cross_entropy"}
            | {"from": "a", "inputs": {"x": "next_x", "labels": "next_labels"}},
        ],
        data=[{"name": "d", "train": "train.safetensors", "share_with": "rented"}],
        train={"batch_size": 8, "steps": 1},
        cloud=[{"name": name, "speed": 1} for name in ("home", "rented")],
        link=[{"between": ["home", "rented"]}],
    )


def stages_of(text):
    """Each stage's name, device and attributes, with the kinds of its ops."""
    found = re.findall(r"neb\.stage (\w+ \S+ in \S+) \([^)]*\)(.*?\n    \})", text, re.DOTALL)
    return sorted((head, re.sub(r"%\S+", "", body)) for head, body in found)


@pytest.mark.parametrize(
    ("rewrite", "values", "mark"),
    [
        (None, {}, "neb.route"),
        (None, {"cloud.rented.replicas": 2, "cloud.home.devices": 2}, "sliced"),
        (data_parallel, {"train.sync_every": 2}, "@exchange"),
        (streams, {}, "carries"),
    ],
    ids=["pipeline", "replicas", "data parallel", "several models"],
)
def test_neb_opt_makes_the_stages_of_the_bundles(rewrite, values, mark, mlp_job, tmp_path):
    job = [rewrite(mlp_job) if rewrite else mlp_job, *settings(values)]
    run("neb-compile", *job, "--out", tmp_path / "out")
    imported = run("neb-translate", "--job", *job).stdout
    lowered = run("neb-opt", "--neb-pipeline", "--dump-pass-pipeline", input=imported)
    bundled = "".join(file.read_text() for file in tmp_path.glob("out/*/stages.mlir"))
    assert mark in lowered.stdout
    assert stages_of(lowered.stdout) == stages_of(bundled) != []
    assert re.findall(r"neb-[\w-]+", lowered.stderr)[-1] == "neb-verify-placement"


def test_data_that_is_only_scaled_is_called_data(mlp_job, tmp_path):
    model = mlp.build()
    gain = numpy_helper.from_array(np.ones(mlp.FEATURES, np.float32), "gain")
    model.graph.initializer.append(gain)
    model.graph.node.insert(0, helper.make_node("Mul", ["x", "gain"], ["scaled"]))
    model.graph.node[1].input[0] = "scaled"
    onnx.save(model, tmp_path / "model.onnx")
    values = {"data.share_with": "rented", "partition.cuts": "layer0.weight"}
    plan = json.loads(run("neb-compile", mlp_job, "--plan", "--json", *settings(values)).stdout)
    received = plan["clouds"][1]["receives"]
    assert ["x"] in [tensor["reveals"] for tensor in received]
    assert "activations" not in {tensor["what"] for tensor in received}


def widen(tmp_path, first, second):
    """Gives the model's first two layers those widths, with weights that take no room on disk."""
    model = mlp.build()
    sizes = {"layer0.weight": [mlp.FEATURES, first], "layer1.weight": [first, second]}
    sizes |= {"layer0.bias": [first], "layer1.bias": [second], "layer2.weight": [second, 16]}
    for weight in model.graph.initializer:
        if weight.name in sizes:
            weight.dims[:] = sizes[weight.name]
            onnx.external_data_helper.set_external_data(
                weight, "hollow", 0, 4 * int(np.prod(weight.dims))
            )
            weight.ClearField("raw_data")
    with (tmp_path / "hollow").open("wb") as file:
        file.truncate(4 * first * max(second, mlp.FEATURES))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())


def test_a_plan_is_refused_if_its_bundles_would_be(mlp_job, tmp_path):
    """200 rows of two million values are too much for one message."""
    widen(tmp_path, 2**21, 16)
    values = {
        "train.batch_size": 200,
        "train.micro_batches": 1,
        "partition.cuts": "[layer1,layer3]",
    }
    given = [mlp_job, *settings(values)]
    planned = run("neb-compile", *given, "--plan", status=2).stderr
    assert "one message would carry more than" in planned
    assert run("neb-compile", *given, "--out", tmp_path / "out", status=2).stderr == planned
    run("neb-compile", *given, "--plan", "--set=link.0.forward=int8", "--set=link.0.backward=int8")


def test_an_update_may_be_larger_than_one_message(mlp_job, tmp_path):
    widen(tmp_path, 17_000, 17_000)
    plan = json.loads(run("neb-compile", data_parallel(mlp_job), "--plan", "--json").stdout)
    assert plan["wire_bytes_per_step"] > 2 * 2**30


@pytest.mark.parametrize("highest", [1, 9])
def test_a_declared_mask_may_leave_only_if_it_holds_zeros_and_ones(highest, mlp_job, tmp_path):
    model = mlp.build()
    flags = helper.make_tensor_value_info("flags", TensorProto.INT64, ["batch", 16])
    flags.type.denotation = "MASK"
    model.graph.input.append(flags)
    (reader,) = (i for i, node in enumerate(model.graph.node) if node.name == "gemm2")
    model.graph.node[reader].input[0] = "masked"
    model.graph.node.insert(reader, helper.make_node("Mul", ["hidden2", "keep"], ["masked"]))
    model.graph.node.insert(0, helper.make_node("Cast", ["flags"], ["keep"], to=TensorProto.FLOAT))
    onnx.save(model, tmp_path / "model.onnx")
    for file in (tmp_path / "train.safetensors", tmp_path / "eval.safetensors"):
        rows = load_file(file)
        save_file(rows | {"flags": np.full((len(rows["x"]), 16), highest)}, file)
    cuts = 'partition.cuts=["layer1.weight", "layer3.weight"]'
    plan = run("neb-compile", mlp_job, "--plan", "--json", "--set", cuts)
    rented = json.loads(plan.stdout)["clouds"][1]
    assert (["flags"] in [tensor["reveals"] for tensor in rented["receives"]]) == (highest == 1)


def test_plan_and_compile_agree_at_the_limit_of_memory(mlp_job, tmp_path):
    pinned = {"train.micro_batches": 1, "partition.cuts": "layer2", "plan.recompute": "false"}
    run("neb-compile", mlp_job, *settings(pinned), "--out", tmp_path / "free")
    home = json.loads((tmp_path / "free/plan.json").read_text())["clouds"][0]
    assert home["memory_bytes"] < home["compiled_memory_bytes"]
    for lack, status in [(0, 0), (1, 2)]:
        limit = {"cloud.home.memory": f"{home['compiled_memory_bytes'] - lack}B"}
        job = [mlp_job, *settings(pinned | limit)]
        run("neb-compile", *job, "--plan", status=status)
        run("neb-compile", *job, "--cloud=rented", "--out", tmp_path / str(lack), status=status)
