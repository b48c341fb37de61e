"""An index beyond its table is refused just where ONNX Runtime or PyTorch would refuse it."""

import importlib.util
import re
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save_file

import families
from harness import losses, nebula, read_lines, settings, tool, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

ENTRIES, WIDTH, CLASSES, ROWS, BATCH = 10, 4, 3, 14, 4
LOOKUP = "[lookup] found = Gather(table, index)"
COLUMN = "index = Slice(ids, one, two, one)"


def write_model(folder, nodes, labelled=False):
    """`nodes` turn `ids` into `found`, of the shape [batch, any, WIDTH], or into `loss`."""
    head = """pooled = ReduceMean <keepdims = 0> (found, one)  hidden = MatMul(pooled, inner)
              bent = Tanh(hidden)  logits = MatMul(bent, outer)"""
    body = f"index = Identity(ids) {LOOKUP} {head} {nodes}" if labelled else f"{nodes} {head}"
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        main (int64[batch, length] ids {", int64[batch] grades" * labelled})
          => ({"float[batch] loss" if labelled else f"float[batch, {CLASSES}] logits"})
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] ten = {{10}},
         int64[1] hundred = {{100}}, int64[1] width = {{{WIDTH}}}> {{ {body} }}""")
    random = np.random.default_rng(0)
    shapes = {"table": (ENTRIES, WIDTH), "inner": (WIDTH, WIDTH), "outer": (WIDTH, CLASSES)}
    for name, shape in shapes.items():
        values = random.normal(size=shape).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")


def write(folder, nodes, ids, eval_ids=None, grades=None, clouds=1):
    write_model(folder, nodes, labelled=grades is not None)
    data = {}
    for split, rows in (("train", ids), ("eval", eval_ids)):
        if rows is not None:
            tensors = {"ids": rows, "labels": np.arange(len(rows)) % CLASSES}
            tensors["lengths.length"] = np.full(len(rows), rows.shape[1])
            extra = {} if grades is None else {"grades": grades}
            save_file(tensors | extra, folder / f"{split}.safetensors")
            data[split] = f"{split}.safetensors"
    loss = "cross_entropy" if grades is None else "output:loss"
    train = {"steps": 4, "batch_size": BATCH, "micro_batches": 1, "shuffle": False}
    return write_job(
        folder / "job.toml",
        model={"source": "model.onnx", "loss": loss},
        data=data | {"buckets": 1},
        train=train | {"dropout": False, "checkpoint_every": 1, "keep_checkpoints": 0},
        **topology(clouds),
    )


def run(folder, *options):
    """Compiles and runs one cloud without Python. Gives the first tool that fails, or the last."""
    commands = (
        [tool("neb-compile"), folder / "job.toml", "--out", folder / "bundles", *options],
        [tool("neb-run"), folder / "bundles/home", "--out", folder / "run"],
    )
    for command in commands:
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        if result.returncode:
            break
    return result


def is_checked_in_steps(bundles):
    return any("bad_index/" in file.read_text() for file in bundles.glob("*/stages.mlir"))


def saved_steps(run_folder):
    return sorted(int(path.name[5:]) for path in run_folder.glob("checkpoints/step-*"))


def onnx_runtime(folder, ids):
    """The loss of these first rows, or None if it refuses them."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    try:
        (logits,) = session.run(None, {"ids": ids})
    except Exception as failure:
        assert re.search("bounds|range|invalid ind", str(failure), re.IGNORECASE), failure
        return None
    chosen = logits[np.arange(len(ids)), np.arange(len(ids)) % CLASSES]
    return np.mean(np.log(np.exp(logits).sum(1)) - chosen)


def some_ids(least=0, most=ENTRIES - 1, length=3):
    ids = np.random.default_rng(1).integers(least, most + 1, (ROWS, length))
    ids[0, :2] = least, most
    return ids


def with_fault(value, row=9, column=1):
    """Row 9 is in the third step."""
    ids = some_ids()
    ids[row, column] = value
    return ids


@pytest.mark.parametrize(
    ("nodes", "ids", "index", "held"),
    [
        ("index = Identity(ids)", with_fault(10), 10, 10),
        ("index = Identity(ids)", with_fault(-1), -1, -1),
        ("index = Add(ids, two)", some_ids(), 11, 9),
        ("index = Mul(two, ids)", some_ids(), 18, 9),
        ("index = Sub(ids, hundred)", some_ids(89, 105), -11, 89),
    ],
)
def test_what_the_manifest_shows_is_refused_before_training(nodes, ids, index, held, tmp_path):
    write(tmp_path, f"{nodes} {LOOKUP}", ids)
    result = run(tmp_path)
    assert result.returncode == 2
    assert f'node "lookup": index {index} is outside the table "table" of 10' in result.stderr
    assert f'train.safetensors: tensor "ids" holds {held})' in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("nodes", "ids"),
    [
        ("index = Sub(ids, ten)", some_ids()),
        ("index = Sub(ids, hundred)", some_ids(100, 109)),
        ("index = Mod(ids, ten)", some_ids(0, 10**6)),
        ("flags = Greater(ids, two) n = Cast <to = 7> (flags) index = CumSum(n, one)", some_ids()),
        ("small = Less(ids, ten) index = Where(small, ids, zero)", some_ids(0, 99)),
        (COLUMN, some_ids()),
    ],
)
def test_what_is_proven_costs_nothing(nodes, ids, tmp_path):
    write(tmp_path, f"{nodes} {LOOKUP}", ids)
    assert run(tmp_path).returncode == 0
    assert not is_checked_in_steps(tmp_path / "bundles")
    assert losses(tmp_path / "run")[0] == pytest.approx(onnx_runtime(tmp_path, ids[:BATCH]), 1e-5)


# Each takes its index from the second column.
UNPROVEN = {
    "Gather": f"{COLUMN} {LOOKUP}",
    "GatherND": f"{COLUMN} point = Unsqueeze(index, two) [lookup] found = GatherND(table, point)",
    "GatherElements": f"""{COLUMN} all = Expand(index, width)
        [lookup] rows = GatherElements(table, all)  found = Unsqueeze(rows, one)""",
    "ScatterND": f"""{COLUMN} flat = Squeeze(index, one)  safe = Mul(flat, zero)
        rows = Gather(table, safe)
        [lookup] changed = ScatterND <reduction = "add"> (table, index, rows)
        taken = Gather(changed, safe)  found = Unsqueeze(taken, one)""",
    "through floats": f"""column = Slice(ids, one, two, one)  real = Cast <to = 1> (column)
        whole = Floor(real)  index = Cast <to = 7> (whole) {LOOKUP}""",
}


@pytest.mark.parametrize("index", [10, -11, -10])
@pytest.mark.parametrize("form", UNPROVEN)
def test_the_run_stops_where_onnx_runtime_does(form, index, tmp_path):
    ids = with_fault(index)
    ids[:, 0] += 1000  # No table is asked for these.
    write(tmp_path, UNPROVEN[form], ids)
    result = run(tmp_path)
    assert is_checked_in_steps(tmp_path / "bundles")
    assert losses(tmp_path / "run")[0] == pytest.approx(onnx_runtime(tmp_path, ids[:BATCH]), 1e-5)
    if onnx_runtime(tmp_path, ids) is not None:
        # The last step has two filler rows.
        assert (index, result.returncode, saved_steps(tmp_path / "run")) == (-10, 0, [1, 2, 3, 4])
        return
    assert result.returncode == 2
    assert f'step 3: index {index} is outside the table "table" of 10' in result.stderr
    assert 'at node "lookup"' in result.stderr
    assert max(saved_steps(tmp_path / "run")) <= 2
    assert len(losses(tmp_path / "run")) == 2


def test_an_evaluation_is_checked_too(tmp_path):
    write(tmp_path, UNPROVEN["Gather"], some_ids(), with_fault(2**40 + 1))
    result = run(tmp_path)
    assert result.returncode == 2
    assert f"the evaluation after step 0: index {2**40 + 1} is outside" in result.stderr
    assert not read_lines(tmp_path / "run/eval.jsonl")


@pytest.mark.parametrize("narrow", ["train", "eval"])
@pytest.mark.parametrize(("value", "status"), [(105, 0), (99, 0), (89, 2)])
def test_padding_that_the_runtime_adds_is_no_fault(narrow, value, status, tmp_path):
    """Its zeros would give the index -100."""
    splits = {name: some_ids(100, 109, 3 if name == narrow else 6) for name in ("train", "eval")}
    splits[narrow][9, 2] = value
    for ids in splits.values():
        ids[:, 0] = 1000
    nodes = f"""rest = Slice(ids, one, hundred, one)  turned = Transpose(rest)
        shifted = Sub(turned, hundred)  index = Transpose(shifted) {LOOKUP}"""
    write(tmp_path, nodes, splits["train"], splits["eval"])
    result = run(tmp_path)
    assert result.returncode == status, result.stderr
    assert ("index -11 is outside" in result.stderr) == (status == 2)


@pytest.mark.parametrize("loss", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize(("label", "status"), [(-100, 0), (CLASSES, 2), (-1, 2)])
def test_computed_labels_must_name_a_class(loss, label, status, tmp_path):
    grades = -(np.arange(ROWS) % CLASSES)
    grades[9] = -label
    nodes = f"""classes = Neg(grades)
        [judge] loss = {loss} <reduction = "none", ignore_index = -100> (logits, classes)"""
    write(tmp_path, nodes, some_ids(), grades=grades)
    result = run(tmp_path)
    assert result.returncode == status, result.stderr
    fault = f'step 3: index {label} is outside the loss\'s 3 classes at node "judge"'
    assert (fault in result.stderr) == (status == 2)


def random_index(random):
    """Nodes that compute `index` from `ids` by a random chain of integer operators."""
    nodes, last = [], "ids"
    for step in range(random.integers(1, 5)):
        number = int(random.choice([-7, -3, -1, 1, 2, 3, 5, 9]))
        x, c, y = last, f"c{step}", f"v{step}"
        forms = [
            f"{y} = {op}({x}, {c})" for op in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        ]
        forms += [
            f"{y} = Sub({c}, {x})",
            f"{y} = Add({x}, ids)",
            f"{y} = Abs({x})",
            f"{y} = Neg({x})",
            f"{y} = CumSum({x}, one)",
            f"{y} = ReduceSum({x}, one)",
            f"{y} = ReduceMax({x}, one)",
            f"{y} = Slice({x}, zero, one, one)",
            f"t{step} = Less({x}, {c}) {y} = Where(t{step}, {x}, ids)",
            f"t{step} = Equal({x}, {c}) {y} = Where(t{step}, two, {x})",
        ]
        # A broadcast keeps every value as wide as `ids`.
        nodes += [f"{c} = Constant <value_int = {number}> ()", random.choice(forms)]
        nodes.append(f"s{step} = Shape(ids) w{step} = Expand({y}, s{step})")
        last = f"w{step}"
    return " ".join([*nodes, f"index = Identity({last})"])


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(8, 200))]
)
def test_random_arithmetic_is_refused_just_where_onnx_runtime_refuses_it(seed, tmp_path):
    random = np.random.default_rng(seed)
    ids = some_ids(0, random.integers(1, 14))
    write(tmp_path, f"{random_index(random)} {LOOKUP}", ids)
    result = run(tmp_path)
    assert result.returncode == (2 if onnx_runtime(tmp_path, ids) is None else 0), result.stderr
    assert ("is outside the table" in result.stderr) == (result.returncode == 2)


PLACEMENTS = {
    "two clouds": {},
    "checked in the other cloud": {
        "data.share_with": "rented",
        "partition.clouds": '["home", "rented"]',
        "partition.cuts": '["outer"]',
    },
    "replicas": {"cloud.home.replicas": 2, "train.micro_batches": 2},
}


@pytest.mark.parametrize(
    "placement",
    ["two clouds", "checked in the other cloud", pytest.param("replicas", marks=pytest.mark.soak)],
)
def test_no_cloud_saves_the_step(placement, tmp_path):
    nodes = UNPROVEN["Gather"]
    if "other" in placement:
        # The index depends on the rented cloud's weight, though only by way of a zero.
        nodes = """column = Slice(ids, one, two, one)  safe = Mul(column, zero)
            first = Gather(table, safe)  late = MatMul(first, outer)  none = Sub(late, late)
            total = ReduceSum <keepdims = 0> (none, two)  shift = Cast <to = 7> (total)
            index = Add(column, shift)  [lookup] found = Gather(table, index)"""
    job = write(tmp_path, nodes, with_fault(12345), clouds=2)
    options = settings(PLACEMENTS[placement])
    result = nebula("train", job, "--out", tmp_path / "out", *options, status=2)
    assert "step 3: index 12345 is outside" in result.stderr
    assert not (tmp_path / "out/model").exists()
    for cloud in (tmp_path / "out/clouds").iterdir():
        assert max(saved_steps(cloud), default=0) <= 2
    logs = [file.read_text() for file in (tmp_path / "out/logs").iterdir()]
    assert sum("12345" in log for log in logs) == 1


@pytest.mark.parametrize("device", ["cuda", "npu"])
@pytest.mark.parametrize(("index", "status"), [(-10, 0), (4099, 2)])
def test_other_devices_check_too(device, index, status, tmp_path, monkeypatch):
    if device == "npu" and not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tool("neb-run").parents[1] / "test/cuda-double"))
    ids = with_fault(index)
    ids[:, 0] += 1000
    job = write(tmp_path, UNPROVEN["Gather"], ids)
    target = {"cloud.home.arch": "sm_90"} if device == "cuda" else {"cloud.home.npu_target": "CPU"}
    options = settings({"cloud.home.device": device} | target)
    result = nebula("train", job, "--out", tmp_path / "out", *options, status=status)
    assert (f"step 3: index {index} is outside" in result.stderr) == bool(status)


def test_each_data_parallel_cloud_checks_its_own_rows(tmp_path):
    write(tmp_path, UNPROVEN["Gather"], some_ids(), with_fault(77))
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data=[
            {"name": cloud, "cloud": cloud, "train": f"{split}.safetensors"}
            for cloud, split in (("home", "train"), ("rented", "eval"))
        ],
        train={"strategy": "data", "steps": 4, "batch_size": 2 * BATCH, "shuffle": False},
        **topology(2),
    )
    result = nebula("train", job, "--out", tmp_path / "out", status=2)
    assert re.search('cloud "rented".*step 3: index 77 is outside', result.stderr)


@pytest.mark.parametrize(("column", "cloud"), [(1, "home"), (2, "rented")])
def test_both_ends_of_a_stream_are_checked(column, cloud, tmp_path):
    """The second model looks up the third column, of which its manifest says nothing."""
    write_model(tmp_path, f"index = Slice(ids, two, hundred, one) {LOOKUP}")
    (tmp_path / "model.onnx").rename(tmp_path / "second.onnx")
    write(tmp_path, UNPROVEN["Gather"], with_fault(77, column=column), some_ids())
    first = onnx.load(tmp_path / "model.onnx")
    first.graph.node.append(onnx.helper.make_node("Identity", ["ids"], ["passed"]))
    first.graph.node.append(onnx.helper.make_node("ArgMax", ["logits"], ["best"], axis=1))
    first.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("passed", "best"))
    onnx.save(first, tmp_path / "model.onnx")
    second = {"from": "first", "inputs": {"ids": "passed", "labels": "best"}, "cloud": "rented"}
    files = {"train": "train.safetensors", "eval": "eval.safetensors"}
    job = write_job(
        tmp_path / "job.toml",
        model=[
            {"name": "first", "source": "model.onnx", "loss": "cross_entropy", "data": "rows"}
            | {"cloud": "home"},
            {"name": "second", "source": "second.onnx", "loss": "cross_entropy"} | second,
        ],
        data=[{"name": "rows", "share_with": "rented"} | files],
        train={"steps": 4, "batch_size": BATCH, "shuffle": False},
        **topology(2),
    )
    result = nebula("train", job, "--out", tmp_path / "out", status=2)
    assert re.search(f'cloud "{cloud}".*step 3: index 77 is outside', result.stderr)


@pytest.mark.parametrize(("positions", "status"), [(families.LENGTH + 2, 0), (families.LENGTH, 2)])
def test_robertas_positions_start_after_its_padding_id(positions, status, tmp_path):
    config = {"intermediate_size": 48, "max_position_embeddings": positions, "num_hidden_layers": 1}
    family = families.Family("roberta", "classification", config)
    family.save(tmp_path)
    rows = family.rows()
    if status:
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            family.build()(rows["input_ids"])
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "./model", "task": "classification"},
        data={"train": "rows.safetensors", "buckets": 1},
        train={"steps": 1, "batch_size": families.ROWS, "micro_batches": 1},
        **topology(1),
    )
    assert Inputs(jobs.load(job)).model.graph.is_file()
    result = nebula("train", job, "--out", tmp_path / "out", status=status)
    assert (f"index {families.LENGTH} is outside" in result.stderr) == bool(status)
    assert status or not is_checked_in_steps(tmp_path / "out/bundles")
