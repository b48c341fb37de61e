"""Jobs of several ONNX graphs against the same modules in PyTorch. No recipe is involved."""

import json
import warnings

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy

import ranks
from harness import checkpoint, losses, nebula, read_lines, settings, write_job

TOLERANCE = 2e-4
WORDS, WIDTH, RATE, STEPS = 30, 8, 0.02, 6
TRAIN = {"steps": STEPS, "learning_rate": RATE, "lr_schedule": "constant", "shuffle": False}
TRAIN |= {"dropout": False, "micro_batches": 2}


class Layers(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.table, self.out = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, outputs)


class Guesser(Layers):
    def forward(self, ids):
        logits, real = self.out(self.table(ids).tanh()), ids != 0
        loss = cross_entropy(logits.transpose(1, 2), ids, reduction="none") * real
        guess = logits.argmax(-1) * real
        return loss.sum(1), real.sum(1).float(), guess, torch.where(real, ids % 2, -100)


class Judge(Layers):
    def forward(self, guess):
        return self.out(self.table(guess).tanh())


class Encoder(Layers):
    def forward(self, ids, attention_mask):
        return self.out(self.table(ids).tanh()), attention_mask.float()


class Decoder(Layers):
    def forward(self, ids, states, keep):
        own = self.table(ids)
        scores = own @ states.transpose(1, 2) + (keep[:, None] - 1) * 1e4
        return self.out(own + scores.softmax(-1) @ states)


def export(module, file, inputs, outputs):
    """`inputs` maps each name to an example and the name of its second axis."""
    axes = {name: {0: "batch", 1: axis} for name, (_, axis) in inputs.items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(example for example, _ in inputs.values()),
            file,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            do_constant_folding=False,
            dynamo=False,
        )
    return module


def write_rows(file, rows, longest, axis, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, longest + 1, rows)
    mask = np.arange(longest) < lengths[:, None]
    ids = random.integers(1, WORDS, (rows, longest)) * mask
    tensors = {"ids": ids, "attention_mask": mask * 1, "labels": np.where(mask, ids // 2, -100)}
    save_file(tensors | {f"lengths.{axis}": lengths}, file)


def batch(file, step, size):
    rows = load_file(file)
    first = step % -(-len(rows["ids"]) // size) * size
    return {name: torch.tensor(tensor[first : first + size]) for name, tensor in rows.items()}


def descend(loss, *optimizers):
    weights = [weight for each in optimizers for weight in each.param_groups[0]["params"]]
    loss.backward()
    nn.utils.clip_grad_norm_(weights, 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def adamw(module, rate=RATE):
    return torch.optim.AdamW(module.parameters(), rate, weight_decay=0)


def assert_trained_as(out, modules):
    expected = {
        f"{model}/{name}": weight.detach()
        for model, module in modules.items()
        for name, weight in module.named_parameters()
    }
    found = checkpoint(out, STEPS, "weights")
    assert found.keys() == expected.keys()
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, atol=TOLERANCE, err_msg=name)


def clouds(*names):
    return {
        "cloud": [{"name": name, "threads": 1} for name in names],
        "link": [
            {"between": [name, names[-1]], "forward": "none", "backward": "none"}
            for name in names[:-1]
        ],
    }


@pytest.fixture
def streams(tmp_path):
    """Writes two guessers, which share a batch of 12 as 8 and 4, and their judge."""
    torch.manual_seed(0)
    ids = (torch.ones(2, 3, dtype=torch.long), "sequence")
    modules = {}
    for seed, (name, rows, longest) in enumerate([("east", 21, 9), ("west", 15, 5)]):
        outputs = ["loss", "count", "guess", "odd"]
        modules[name] = export(Guesser(WORDS), tmp_path / f"{name}.onnx", {"ids": ids}, outputs)
        write_rows(tmp_path / f"{name}.safetensors", rows, longest, "sequence", seed)
    modules["judge"] = export(Judge(2), tmp_path / "judge.onnx", {"guess": ids}, ["logits"])
    return modules


def write_streams(folder, places=("east", "west", "hub")):
    guesser = {"loss": "output:loss", "targets": "count"}
    judge = {"loss": "cross_entropy", "from": ["east", "west"], "inputs": {"labels": "odd"}}
    judge["train"] = {"optimizer": "sgd", "momentum": 0.9, "learning_rate_factor": 3}
    keys = {"east": guesser | {"data": "east"}, "west": guesser | {"data": "west"}, "judge": judge}
    return write_job(
        folder / "job.toml",
        model=[
            {"name": name, "source": f"{name}.onnx", "cloud": place} | keys[name]
            for name, place in zip(keys, places, strict=True)
        ],
        data=[
            {"name": name, "weight": weight, "share_with": places[-1], "buckets": 2}
            | {"train": f"{name}.safetensors", "eval": f"{name}.safetensors"}
            for name, weight in (("east", 2), ("west", 1))
        ],
        train=TRAIN | {"batch_size": 12},
        **clouds(*dict.fromkeys(places)),
    )


def judge_loss(modules, ids_by_guesser):
    logits, labels = [], []
    for name, ids in ids_by_guesser.items():
        _, _, guess, odd = modules[name](ids)
        logits.append(modules["judge"](guess).flatten(0, 1))
        labels.append(odd.flatten())
    return cross_entropy(torch.cat(logits), torch.cat(labels))


@pytest.mark.parametrize(
    ("places", "values"),
    [
        (("east", "west", "hub"), {}),
        (("hub", "hub", "hub"), {}),
        pytest.param(
            ("east", "west", "hub"),
            {"cloud.hub.replicas": 2, "cloud.east.devices": 2},
            marks=[ranks.needs_mpi, pytest.mark.soak],
        ),
    ],
    ids=["three clouds", "one cloud", "many ranks"],
)
def test_streams_train_as_in_pytorch(places, values, streams, tmp_path):
    out = tmp_path / "out"
    nebula("train", write_streams(tmp_path, places), "--out", out, *settings(values))
    optimizers = {name: adamw(streams[name]) for name in ("east", "west")}
    judge = torch.optim.SGD(streams["judge"].parameters(), 3 * RATE, momentum=0.9)
    for step, line in zip(range(STEPS), read_lines(out / "metrics.jsonl"), strict=True):
        ids = {
            name: batch(tmp_path / f"{name}.safetensors", step, size)["ids"]
            for name, size in (("east", 8), ("west", 4))
        }
        expected = descend(judge_loss(streams, ids), judge)
        assert line["loss"] == line["loss.judge"] == pytest.approx(expected, abs=TOLERANCE)
        for name, optimizer in optimizers.items():
            sums, counts, _, _ = streams[name](ids[name])
            expected = descend(sums.sum() / counts.sum(), optimizer)
            assert line[f"loss.{name}"] == pytest.approx(expected, abs=TOLERANCE)
    assert_trained_as(out, streams)

    ids = {name: batch(tmp_path / f"{name}.safetensors", 0, 100)["ids"] for name in optimizers}
    scores = json.loads((out / "summary.json").read_text())["eval"]
    assert scores["loss"] == pytest.approx(judge_loss(streams, ids).item(), abs=TOLERANCE)


def test_a_stream_goes_one_way_and_the_plan_names_it(streams, tmp_path):
    job = write_streams(tmp_path)
    plan = json.loads(nebula("plan", job, "--json").stdout)
    assert [model["batch_size"] for model in plan["models"]] == [8, 4, 12]
    assert not any(model["gets_gradient"] for model in plan["models"])
    east, west, hub = plan["clouds"]
    assert east["receives"] == west["receives"] == []
    seen = {name for tensor in hub["receives"] for name in tensor["reveals"]}
    assert seen == {"guess", "labels", "row_weights"}
    assert "Model judge (in hub; has a loss)" in nebula("plan", job).stdout


def test_streams_that_do_not_fit_are_refused(streams, tmp_path):
    job = write_streams(tmp_path)

    def refusal(**renames):
        values = {f"model.judge.inputs.{name}": output for name, output in renames.items()}
        return nebula("plan", job, *settings(values), status=2).stderr

    assert '"east" has no output "even"; it has loss, count' in refusal(labels="even")
    assert "cannot send floats that its weights made" in refusal(labels="loss")
    assert 'takes "guess" with 2 axes' in refusal(guess="count")
    assert 'has "gues" in model.inputs, but takes only guess, labels' in refusal(gues="odd")
    for name, ports in (("west", "output"), ("judge", "input")):
        model = onnx.load(tmp_path / f"{name}.onnx")
        for port in getattr(model.graph, ports):
            port.type.denotation = f"words of {name}"
        onnx.save(model, tmp_path / f"{name}.onnx")
    assert 'reads "guess" as words of judge, but "west" writes it as words of west' in refusal()


def edit(file, nodes, outputs=(), weights=None):
    """Appends nodes, given as (operator, inputs, output, attributes), and names more outputs."""
    model = onnx.load(file)
    for operator, inputs, output, attributes in nodes:
        model.graph.node.append(onnx.helper.make_node(operator, inputs, [output], **attributes))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for name, values in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, file)


def test_a_stream_is_checked_against_its_consumer(streams, tmp_path):
    job = write_streams(tmp_path)
    for name in ("east", "west"):
        edit(tmp_path / f"{name}.onnx", [("Identity", ["ids"], "same", {})], ["same"])
    stderr = nebula("plan", job, "--set=model.judge.inputs.labels=same", status=2).stderr
    assert 'tensor "ids" holds 29' in stderr

    edit(tmp_path / "judge.onnx", [("ReduceMean", ["logits"], "mean", {"keepdims": 0})], ["mean"])
    values = settings({"model.judge.loss": "output:mean", "model.judge.inputs": "{}"})
    assert "would count the filler rows" in nebula("plan", job, *values, status=2).stderr


@pytest.fixture
def pair(tmp_path):
    """Writes an encoder and a decoder, each with 19 rows of its own."""
    torch.manual_seed(0)
    ids, own = torch.ones(2, 3, dtype=torch.long), torch.ones(2, 4, dtype=torch.long)
    inputs = {"ids": (ids, "length"), "attention_mask": (ids, "length")}
    encoder = export(Encoder(WIDTH), tmp_path / "encoder.onnx", inputs, ["states", "keep"])
    inputs = {"ids": (own, "length"), "states": (torch.ones(2, 3, WIDTH), "source")}
    inputs["keep"] = (ids.float(), "source")
    decoder = export(Decoder(WORDS), tmp_path / "decoder.onnx", inputs, ["logits"])
    write_rows(tmp_path / "source.safetensors", 19, 9, "length", 0)
    write_rows(tmp_path / "target.safetensors", 19, 7, "length", 1)
    return {"encoder": encoder, "decoder": decoder}


def write_pair(folder, places=("near", "far")):
    encoder = {"name": "encoder", "source": "encoder.onnx", "cloud": places[0], "data": "source"}
    decoder = {"name": "decoder", "source": "decoder.onnx", "cloud": places[1], "data": "target"}
    decoder |= {"loss": "cross_entropy", "from": "encoder", "train": {"learning_rate_factor": 2}}
    return write_job(
        folder / "job.toml",
        model=[encoder, decoder],
        data=[
            {"name": name, "train": f"{name}.safetensors", "eval": f"{name}.safetensors"}
            | {"buckets": 4}
            for name in ("target", "source")
        ],
        train=TRAIN | {"batch_size": 8},
        **clouds(*dict.fromkeys(places)),
    )


def pair_loss(modules, folder, step, size):
    source, target = (batch(folder / f"{n}.safetensors", step, size) for n in ("source", "target"))
    states, keep = modules["encoder"](source["ids"], source["attention_mask"])
    logits = modules["decoder"](target["ids"], states, keep)
    return cross_entropy(logits.transpose(1, 2), target["labels"])


@pytest.mark.parametrize(
    ("places", "is_frozen"),
    [(("near", "far"), False), (("near", "near"), False), (("near", "far"), True)],
    ids=["two clouds", "one cloud", "frozen encoder"],
)
def test_a_pair_trains_as_in_pytorch(places, is_frozen, pair, tmp_path):
    out = tmp_path / "out"
    values = {"model.encoder.freeze": "*"} if is_frozen else {}
    nebula("train", write_pair(tmp_path, places), "--out", out, *settings(values))
    optimizers = [adamw(pair["decoder"], 2 * RATE), *[adamw(pair["encoder"])] * (not is_frozen)]
    expected = [descend(pair_loss(pair, tmp_path, step, 8), *optimizers) for step in range(STEPS)]
    assert losses(out) == pytest.approx(expected, abs=TOLERANCE)
    assert_trained_as(out, {"decoder": pair["decoder"]} if is_frozen else pair)
    scores = json.loads((out / "summary.json").read_text())["eval"]
    assert scores["loss"] == pytest.approx(pair_loss(pair, tmp_path, 0, 19).item(), abs=TOLERANCE)


def adapt(module, name, out):
    """Gives the layer `out` an adapter of rank 2 that starts as the bundle's does."""
    stored = {}
    for file in out.glob("bundles/*/weights.safetensors"):
        stored |= load_file(file)
    module.requires_grad_(False)
    factors = {
        part: nn.Parameter(torch.tensor(stored[f"{name}/out.weight.lora_{part}"])) for part in "AB"
    }
    module.out.register_forward_hook(lambda _, x, y: y + 3 * x[0] @ factors["A"].T @ factors["B"].T)
    return nn.ParameterDict(factors)


def lora(*models):
    return {f"model.{name}.lora": '{rank = 2, alpha = 6, targets = ["out"]}' for name in models}


def test_each_of_a_pair_may_have_adapters(pair, tmp_path):
    out = tmp_path / "out"
    nebula("train", write_pair(tmp_path), "--out", out, *settings(lora("encoder", "decoder")))
    adapters = {name: adapt(module, name, out) for name, module in pair.items()}
    optimizers = [adamw(adapters["decoder"], 2 * RATE), adamw(adapters["encoder"])]
    expected = [descend(pair_loss(pair, tmp_path, step, 8), *optimizers) for step in range(STEPS)]
    assert losses(out) == pytest.approx(expected, abs=TOLERANCE)
    assert len(checkpoint(out, STEPS, "weights")) == 4
    for name, factors in adapters.items():
        file = out / ("model/encoder" if name == "encoder" else "model") / "model.onnx"
        weights = {w.name: onnx.numpy_helper.to_array(w) for w in onnx.load(file).graph.initializer}
        merged = pair[name].out.weight + 3 * factors["B"] @ factors["A"]
        np.testing.assert_allclose(weights["out.weight"], merged.detach(), atol=TOLERANCE)


def test_a_stream_may_come_from_adapters_and_go_to_a_whole_model(streams, tmp_path):
    out = tmp_path / "out"
    nebula("train", write_streams(tmp_path), "--out", out, *settings(lora("east")))
    optimizer = adamw(adapt(streams["east"], "east", out))
    for step, line in zip(range(STEPS), read_lines(out / "metrics.jsonl"), strict=True):
        sums, counts, _, _ = streams["east"](batch(tmp_path / "east.safetensors", step, 8)["ids"])
        expected = descend(sums.sum() / counts.sum(), optimizer)
        assert line["loss.east"] == pytest.approx(expected, abs=TOLERANCE)
    assert {"west/out.weight", "judge/out.weight"} < checkpoint(out, STEPS, "weights").keys()


def test_paired_text_stays_home_and_gradients_cross_only_if_needed(pair, tmp_path):
    job = write_pair(tmp_path)
    near, far = json.loads(nebula("plan", job, "--json").stdout)["clouds"]
    seen = {name for tensor in near["receives"] + far["receives"] for name in tensor["reveals"]}
    assert seen == {"attention_mask", "row_weights"}
    assert "input_gradient" in {tensor["phase"] for tensor in near["receives"]}

    frozen = json.loads(nebula("plan", job, "--json", "--set=model.encoder.freeze=*").stdout)
    assert frozen["clouds"][0]["receives"] == []
    assert not frozen["models"][0]["gets_gradient"]

    nebula("compile", job, "--out", tmp_path / "bundles")
    for cloud, name in (("near", "source"), ("far", "target")):
        (file,) = (tmp_path / "bundles" / cloud / "data").rglob("train*")
        assert (load_file(file)["ids"] == load_file(tmp_path / f"{name}.safetensors")["ids"]).all()


def test_the_named_tensor_is_what_crosses(pair, tmp_path):
    """The sender's ids meet a second table, and the receiver first makes its input larger."""
    second = [("Gather", ["kinds", "ids"], "more", {}), ("Add", ["states", "more"], "sum", {})]
    kinds = np.random.default_rng(0).normal(size=(WORDS, WIDTH)).astype(np.float32)
    edit(tmp_path / "encoder.onnx", second, ["sum"], {"kinds": kinds})
    decoder = onnx.load(tmp_path / "decoder.onnx")
    for node in decoder.graph.node:
        node.input[:] = [f"long_{n}" if n in ("states", "keep") else n for n in node.input]
    for name in ("states", "keep"):
        longer = onnx.helper.make_node("Concat", [name] * 3, [f"long_{name}"], axis=1)
        decoder.graph.node.insert(0, longer)
    onnx.save(decoder, tmp_path / "decoder.onnx")
    plan = nebula("plan", write_pair(tmp_path), "--json", "--set=model.decoder.inputs.states=sum")
    far = json.loads(plan.stdout)["clouds"][1]
    wide = {tensor["type"] for tensor in far["receives"] if tensor["type"].count(",") == 2}
    assert wide == {f"F32[4, 9, {WIDTH}]"}


def test_pairs_that_do_not_fit_are_refused(pair, tmp_path):
    job = write_pair(tmp_path)
    edit(tmp_path / "encoder.onnx", [("Cast", ["ids"], "text", {"to": 1})], ["text"])
    stderr = nebula("plan", job, "--set=model.decoder.inputs.keep=text", status=2).stderr
    assert 'cloud "far" needs "ids"' in stderr

    write_rows(tmp_path / "target.safetensors", 18, 7, "length", 1)
    assert "has 18 rows, but it is paired row by row with" in nebula("plan", job, status=2).stderr


def exposures(job, **values):
    clouds = json.loads(nebula("plan", job, "--json", *settings(values)).stdout)["clouds"]
    return {(each["data"], c["name"]): each["from"] for c in clouds for each in c["learns"]}


def test_a_paired_data_set_needs_trust_wherever_its_gradients_go(pair, tmp_path):
    job, distrust = write_pair(tmp_path), {"data.target.trust": "[]"}
    found = exposures(job)
    assert found.keys() == {("source", "far"), ("target", "near")}
    assert "gradients" in found["target", "near"]
    said = nebula("compile", job, "--out", tmp_path / "b", *settings(distrust), status=2).stderr
    assert 'made from the data "target"' in said
    assert said.endswith('trust = ["near"]\n')
    # Nothing comes back to a frozen encoder.
    nebula(
        "compile", job, "--out", tmp_path / "b", *settings(distrust | {"model.encoder.freeze": "*"})
    )


def test_a_stream_reaches_only_its_reader_and_that_ones_mirror(streams, tmp_path):
    job = write_streams(tmp_path)
    assert exposures(job).keys() == {("east", "hub"), ("west", "hub")}
    nebula("compile", job, "--out", tmp_path / "b", "--set=data.west.trust=[]")
    mirrored = {"cloud.hub.mirror_to": "east", "data.west.trust": "[]"}
    assert exposures(job, **mirrored)["west", "east"] == ["checkpoints"]
    said = nebula("compile", job, "--out", tmp_path / "b", *settings(mirrored), status=2).stderr
    assert 'cloud "east" would receive checkpoints made from the data "west"' in said
