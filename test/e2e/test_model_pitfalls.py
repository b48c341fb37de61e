"""What exporters write trains as in PyTorch, at the corners where importers go wrong."""

import copy
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn
from torch.nn import functional

from harness import checkpoint, read_lines, tool, topology, write_job
from onnx_training import VOCABULARY, Run, points, sentences

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:Constant folding"
)

WIDTH = 32


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def edit_model(run, edit):
    model = onnx.load(run.folder / "model.onnx")
    edit(model)
    onnx.save(model, run.folder / "model.onnx")


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, WIDTH)
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x)).tanh())


class Decoder(nn.Module):
    """Has a rotary table, a stored mask and a scale as buffers. Token 0 is padding."""

    def __init__(self, padding_row=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=padding_row)
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.last = nn.Linear(WIDTH, VOCABULARY)
        angles = torch.outer(torch.arange(16), 100 ** -(torch.arange(WIDTH) / WIDTH))
        self.register_buffer("cosines", angles.cos())
        self.register_buffer("visible", torch.ones(16, 16).tril())
        self.register_buffer("scale", torch.tensor([0.2]))

    def forward(self, ids):
        length = ids.shape[1]
        hidden = self.embedding(ids)
        query = self.middle(hidden) * self.cosines[:length] * self.scale
        visible = (self.visible[:length, :length] > 0) & (ids != 0)[:, None, :]
        attended = functional.scaled_dot_product_attention(
            query[:, None], hidden[:, None], hidden[:, None], visible[:, None]
        )
        return self.last(self.norm(hidden + attended[:, 0]))


def test_buffers_stay_a_bare_layer_norm_trains_and_a_row_may_be_masked_whole(tmp_path):
    rows = sentences([4, 6, 2, 5])
    rows["ids"][:2, :2] = 0
    run = Run(tmp_path, Decoder(), rows)
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert {"cosines", "visible", "scale"} <= {tensor.name for tensor in graph.initializer}
    assert [len(node.output) for node in graph.node if node.op_type == "LayerNormalization"] == [1]
    run.assert_matches_pytorch()

    plan = json.loads((tmp_path / "bundles/plan.json").read_text())
    trained = sum(cloud["trained"]["values"] for cloud in plan["clouds"])
    assert trained == sum(weight.numel() for weight in run.model.parameters())


def test_a_padding_row_gets_no_gradient(tmp_path):
    rows = sentences([4, 6, 2, 5])
    rows["ids"][:, 1] = 3
    run = Run(tmp_path, Decoder(padding_row=3), rows)
    metadata = {"nebula.padding_rows": json.dumps({"embedding.weight": 3})}
    edit_model(run, lambda model: onnx.helper.set_model_props(model, metadata))
    run.assert_matches_pytorch()
    assert not checkpoint(tmp_path, run.train["steps"], "weights")["embedding.weight"][3].any()


def test_a_model_without_dropout_is_remarked_on_once(tmp_path):
    run = Run(tmp_path, Perceptron(), points(8), train={"dropout": True})
    assert run.compile().stderr.count("has no dropout") == 1


def test_dropout_is_off_in_evaluation(tmp_path):
    def add_dropout(model):
        model.graph.node[-1].output[0] = "undropped"
        dropout = onnx.helper.make_node("Dropout", ["undropped", "", "training"], ["y"])
        model.graph.node.append(dropout)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "training"))

    train = {"dropout": True, "steps": 1, "learning_rate": 1e-12}
    run = Run(tmp_path, Perceptron(), points(8), train=train)
    edit_model(run, add_dropout)
    statuses, log = run.start()
    assert set(statuses) == {0}, log
    undropped = pytest.approx(run.loss_of(run.rows).item(), rel=1e-5)
    assert json.loads((tmp_path / "clouds/home/metrics.jsonl").read_text())["loss"] != undropped
    assert (
        json.loads((tmp_path / "clouds/home/summary.json").read_text())["eval"]["loss"] == undropped
    )


class Stack(nn.Module):
    """Its layers are copies of one, its norms are fresh, and two of its matrices start at zero."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 3)
        layer = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.layers = nn.Sequential(layer, copy.deepcopy(layer))
        self.left, self.right = (nn.Parameter(torch.zeros(WIDTH, WIDTH)) for _ in range(2))
        self.middle = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        hidden = self.layers(self.middle(self.first(x[:, None])).tanh())
        hidden = hidden + hidden @ self.left + hidden.tanh() @ self.right
        return self.last(self.middle(hidden))[:, 0]


def tie_through_identity(model):
    """As some exporters write a tie. PyTorch's uses the one initializer twice."""
    second = [node for node in model.graph.node if "middle.weight" in node.input][-1]
    second.input[0] = "tied.weight"
    model.graph.node.insert(
        0, onnx.helper.make_node("Identity", ["middle.weight"], ["tied.weight"])
    )


def test_each_group_of_equal_initializers_is_tied_or_split_by_itself(tmp_path):
    run = Run(tmp_path, Stack(), points(8), **topology(1), partition={})
    edit_model(run, tie_through_identity)
    assert "as one (middle.weight = tied.weight) or separately (" in run.compile().stderr
    run.assert_matches_pytorch()


def test_copied_layers_are_told_from_a_repeated_one_after_folding(tmp_path):
    model = Stack()
    model.layers.append(nn.Sequential(*[nn.Linear(WIDTH, WIDTH)] * 2))
    run = Run(tmp_path, model, points(8), **topology(1), partition={})
    ports = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (run.rows["x"],), tmp_path / "model.onnx", dynamo=False, **ports)
    assert run.start()[0] == [0]
    steps = read_lines(tmp_path / "clouds/home/metrics.jsonl")
    expected = [loss for loss, *_ in run.train_in_pytorch()]
    np.testing.assert_allclose([step["loss"] for step in steps], expected, rtol=1e-4)


def test_a_run_that_tied_every_group_carries_on_so(tmp_path):
    run = Run(tmp_path, Stack(), points(8), **topology(1), partition={})
    assert run.start("--set=model.shared_initializers=tie")[0] == [0]
    shutil.rmtree(tmp_path / "bundles")
    carried = run.compile(f"--from={tmp_path}/clouds/home", "--set=train.steps=8")
    assert carried.returncode == 0, carried.stderr


class Miscellany(Perceptron):
    """Passes its gradient through operators that the importer spells out in several ops."""

    def forward(self, x):
        hidden = self.middle(functional.elu(self.first(x)))
        grid = hidden.view(-1, 4, 8)
        best, positions = hidden.topk(3)
        parts = [
            functional.softplus(hidden) + functional.mish(hidden) + functional.hardswish(hidden),
            hidden.relu().clamp(max=0.2) + functional.leaky_relu(hidden) + functional.selu(hidden),
            hidden.log_softmax(1) / 8 + hidden.logsumexp(1, keepdim=True) / 8,
            functional.normalize(hidden) + hidden.cumsum(1) / 8 + hidden.flip(1),
            hidden.scatter_add(1, positions, best) + hidden.gather(1, positions).sum(1, True),
            torch.einsum("bij,bkj,bkl->bil", grid, grid, grid).flatten(1),
            functional.pad(grid[:, :, 2:], (1, 1), mode="reflect").flatten(1),
            functional.group_norm(grid, 2).tril().flatten(1) + grid[:, 0].repeat(1, 4),
        ]
        return self.last(torch.stack(parts).mean(0))


def test_spelled_out_operators_have_pytorchs_gradients(tmp_path):
    Run(tmp_path, Miscellany(), points(8)).assert_matches_pytorch()


@pytest.mark.soak
def test_weights_over_2_gb_compile_in_little_memory(tmp_path):
    rows, width = 2**23 + 1, 64
    model = onnx.parser.parse_model(
        f"""<opset_import: ["": 18]>
        main (int64[batch] ids) => (float[batch, {width}] y) {{ y = Gather(table, ids) }}"""
    )
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, width])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    last_row = np.arange(width, dtype=np.float32).tobytes()
    with (tmp_path / "weights").open("wb") as sparse:
        sparse.seek((rows - 1) * len(last_row))
        sparse.write(last_row)
    save_file({"ids": np.arange(4), "labels": np.arange(4)}, tmp_path / "train.safetensors")
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "train.safetensors"},
    )

    # A child's peak starts from its parent's, so a small process must be the parent.
    script = "import os, resource, sys; os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:]); "
    script += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    command = [tool("neb-compile"), job, "--out", tmp_path / "out"]
    peak_kib = int(subprocess.check_output([sys.executable, "-c", script, *command]).split()[-1])
    bundled = tmp_path / "out/local/weights.safetensors"
    with bundled.open("rb") as file:
        file.seek(-len(last_row), os.SEEK_END)
        assert file.read() == last_row
    assert bundled.stat().st_size > 2**31
    bundled.unlink()
    assert peak_kib < 2**19
