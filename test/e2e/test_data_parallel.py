"""Clouds that each train the whole model on rows of their own."""

import itertools
import json
import shutil
import socket
from contextlib import ExitStack

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file, save_file

import mlp
import ranks
from harness import (
    TIMEOUT_SECONDS,
    checkpoint,
    losses,
    nebula,
    read_lines,
    settings,
    tool,
    write_job,
)

TOLERANCE = 2e-4
# The corpora share a batch of 20 as their sizes do, and each ends an epoch on half its share.
ROWS = {"home": 54, "east": 18, "west": 18}
SHARES = {"home": 12, "east": 4, "west": 4}
RATE = 0.02
TRAIN = {"strategy": "data", "steps": 11, "batch_size": 20, "shuffle": False}
TRAIN |= {"learning_rate": RATE, "lr_schedule": "constant", "checkpoint_every": 4}


@pytest.fixture
def job(mlp_job, tmp_path):
    """Three clouds, of which `home` alone is linked to the others, and so relays."""
    rows, first = load_file(tmp_path / "train.safetensors"), 0
    for name, count in ROWS.items():
        own = {key: tensor[first : first + count] for key, tensor in rows.items()}
        save_file(own, tmp_path / f"{name}.safetensors")
        first += count
    return write_job(
        mlp_job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data=[
            {"name": f"at-{name}", "cloud": name, "train": f"{name}.safetensors"}
            | ({"eval": "eval.safetensors"} if name != "west" else {})
            for name in ROWS
        ],
        train=TRAIN,
        cloud=[{"name": name, "threads": 1} for name in ROWS],
        link=[{"between": ["home", name]} for name in ("east", "west")],
    )


def codec(name):
    return {"link.0.backward": name, "link.1.backward": name}


class Perceptron:
    """The model in PyTorch, with its optimizer."""

    def __init__(self, folder):
        self.folder = folder
        self.weights = {
            weight.name: torch.tensor(onnx.numpy_helper.to_array(weight), requires_grad=True)
            for weight in mlp.build().graph.initializer
        }
        self.optimizer = torch.optim.AdamW(self.weights.values(), RATE, weight_decay=0)

    def loss(self, step, clouds):
        """The summed loss of those clouds' rows of the step, and their number."""
        rows = {"x": [], "labels": []}
        for cloud in clouds:
            first = step % 5 * SHARES[cloud]
            for name, tensor in load_file(self.folder / f"{cloud}.safetensors").items():
                rows[name].append(torch.tensor(tensor[first : first + SHARES[cloud]]))
        labels = torch.cat(rows["labels"])
        return self.loss_of(torch.cat(rows["x"]), labels), len(labels)

    def loss_of(self, x, labels):
        for layer in range(4):
            weight, bias = (self.weights[f"layer{layer}.{part}"] for part in ("weight", "bias"))
            x = (x.tanh() if layer else x) @ weight + bias
        return torch.nn.functional.cross_entropy(x, labels, reduction="sum")

    def update(self):
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, step, clouds):
        """Trains on those clouds' rows of the step together, and returns the loss."""
        loss, count = self.loss(step, clouds)
        (loss / count).backward()
        self.update()
        return loss.item() / count


def trained_weights(out, step=11):
    """Those of every cloud, which must be the same to the last bit."""
    files = [out / f"clouds/{name}/checkpoints/step-{step}/weights.safetensors" for name in ROWS]
    assert len({file.read_bytes() for file in files}) == 1
    return load_file(files[0])


def assert_trained_as(out, model):
    for name, tensor in trained_weights(out).items():
        np.testing.assert_allclose(tensor, model.weights[name].detach(), atol=TOLERANCE)


MANY_RANKS = pytest.param(
    {"cloud.home.replicas": 2, "cloud.east.devices": 2}, marks=[ranks.needs_mpi, pytest.mark.soak]
)


@pytest.mark.parametrize("values", [{}, MANY_RANKS], ids=str)
def test_syncing_every_step_is_one_process(values, job, tmp_path):
    out = tmp_path / "out"
    nebula("train", job, "--out", out, *settings(values))
    model = Perceptron(tmp_path)
    expected = [model.step(step, ROWS) for step in range(11)]
    np.testing.assert_allclose(losses(out), expected, rtol=TOLERANCE)
    assert_trained_as(out, model)

    scores = mlp.score(out / "model/model.onnx", tmp_path / "eval.safetensors")
    by_data = {line["data"]: line["loss"] for line in read_lines(out / "eval.jsonl")}
    assert by_data == pytest.approx(dict.fromkeys(["at-home", "at-east"], scores["loss"]), rel=1e-4)
    assert json.loads((out / "summary.json").read_text())["eval"]["data"] == "at-home"
    again = json.loads(nebula("eval", job, out, "--json").stdout)
    assert again["loss"] == pytest.approx(scores["loss"], rel=1e-4)


@pytest.mark.parametrize("values", [{}, MANY_RANKS], ids=str)
def test_the_outer_step_is_nesterovs(values, job, tmp_path):
    """The run is carried on from step 4, and its last step syncs too."""
    out = tmp_path / "out"
    for steps in (4, 11):
        given = {"train.sync_every": 4, "train.steps": steps, **values}
        nebula("train", job, "--out", out, *settings(given))

    anchor, local = Perceptron(tmp_path), {cloud: Perceptron(tmp_path) for cloud in ROWS}
    outer = torch.optim.SGD(anchor.weights.values(), lr=0.7, momentum=0.5, nesterov=True)
    expected = []
    for step in range(11):
        expected.append(np.mean([local[cloud].step(step, [cloud]) for cloud in ROWS]))
        if step + 1 not in (4, 8, 11):
            continue
        with torch.no_grad():
            for name, weight in anchor.weights.items():
                moves = (SHARES[cloud] * (weight - local[cloud].weights[name]) for cloud in ROWS)
                weight.grad = sum(moves) / 20
            outer.step()
            for model in local.values():
                for name, weight in model.weights.items():
                    weight.copy_(anchor.weights[name])
    np.testing.assert_allclose(losses(out), expected, rtol=TOLERANCE)
    assert_trained_as(out, anchor)
    traffic = [step["wire_bytes"] for step in read_lines(out / "metrics.jsonl")]
    assert traffic[7] > 10 * traffic[6]


def train_in_fragments(folder, period, count, delay, steps=11):
    """Streaming DiLoCo. Gives the losses and the shared model."""
    shared, local = Perceptron(folder), {cloud: Perceptron(folder) for cloud in ROWS}
    fragments = [[] for _ in range(count)]
    for name in sorted(shared.weights, key=lambda it: (-shared.weights[it].numel(), it)):
        min(fragments, key=lambda it: sum(shared.weights[n].numel() for n in it)).append(name)
    outer = [
        torch.optim.SGD([shared.weights[n] for n in names], lr=0.7, momentum=0.5, nesterov=True)
        for names in fragments
    ]
    expected, merges_at = [], {}
    for step in range(1, steps + 1):
        expected.append(np.mean([local[cloud].step(step - 1, [cloud]) for cloud in ROWS]))
        for index, names in enumerate(fragments):
            if step == steps or (step - period * (index + 1) // count) % period == 0:
                merges_at[index] = steps if step == steps else min(step + delay, steps - 1)
                for name in names:
                    moves = (shared.weights[name] - local[it].weights[name] for it in ROWS)
                    weighted = map(torch.mul, moves, SHARES.values())
                    shared.weights[name].grad = sum(weighted).detach() / 20
            if merges_at.get(index) == step:
                outer[index].step()
                for model, name in itertools.product(local.values(), names):
                    own = model.weights[name].detach()
                    own.lerp_(shared.weights[name].detach(), 0.5 if delay and step < steps else 1)
    return expected, shared


SOAK = pytest.mark.soak


@pytest.mark.parametrize(
    ("count", "delay", "values"),
    [
        (3, 0, {}),
        (3, 2, {}),
        *(pytest.param(count, 0, {}, marks=SOAK) for count in (1, 2, 4)),
        *(pytest.param(count, delay, {}, marks=SOAK) for count, delay in [(1, 1), (4, 3)]),
        pytest.param(2, 1, *MANY_RANKS.values, marks=MANY_RANKS.marks),
    ],
    ids=str,
)
def test_fragments_and_their_delay_are_streaming_dilocos(count, delay, values, job, tmp_path):
    out = tmp_path / "out"
    given = {"train.sync_every": 4, "train.fragments": count, "train.sync_delay": delay}
    nebula("train", job, "--out", out, *settings(given | values))
    expected, shared = train_in_fragments(tmp_path, 4, count, delay)
    np.testing.assert_allclose(losses(out), expected, rtol=TOLERANCE)
    assert_trained_as(out, shared)

    # A checkpoint holds what is under way.
    final = (out / "clouds/east/checkpoints/step-11/weights.safetensors").read_bytes()
    for folder in out.glob("clouds/*/checkpoints/step-11"):
        shutil.rmtree(folder)
    (out / "summary.json").unlink()
    assert "after step 8" in nebula("train", job, "--out", out, *settings(given | values)).stderr
    assert (out / "clouds/east/checkpoints/step-11/weights.safetensors").read_bytes() == final


def write_sites(job, names, *, helpers=(), rows=None, **link):
    """Sites that are all linked, and share the rows. `helpers` get a second cloud."""
    tensors = load_file(job.with_name("train.safetensors"))
    for index, name in enumerate(names):
        own = {key: tensor[index : rows : len(names)].copy() for key, tensor in tensors.items()}
        save_file(own, job.with_name(f"{name}.safetensors"))
    exact = {"forward": "none", "backward": "none"}
    return write_job(
        job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data=[
            {
                "name": name,
                "cloud": name,
                "train": f"{name}.safetensors",
                "eval": "eval.safetensors",
            }
            for name in names
        ],
        train=TRAIN | {"batch_size": 32},
        cloud=[{"name": name, "threads": 1} for name in names]
        + [{"name": f"{name}-2", "site": name, "threads": 1} for name in helpers],
        link=[{"between": pair, **link} for pair in itertools.combinations(names, 2)]
        + [{"between": [name, f"{name}-2"], **exact} for name in helpers],
    )


@pytest.mark.parametrize(
    "values", [{}, {"train.sync_every": 3, "train.fragments": 2, "train.sync_delay": 1}], ids=str
)
def test_a_site_may_be_a_pipeline(values, mlp_job, tmp_path):
    models = []
    for helpers in ([], ["a", "b"]):
        out = tmp_path / f"out{len(helpers)}"
        job = write_sites(mlp_job, ["a", "b"], helpers=helpers)
        nebula("train", job, "--out", out, *settings(values))
        trained = onnx.load(out / "model/model.onnx").graph.initializer
        scores = [line["loss"] for line in read_lines(out / "eval.jsonl")]
        models.append([losses(out), scores, *map(onnx.numpy_helper.to_array, trained)])
    assert load_file(out / "clouds/b-2/checkpoints/step-11/weights.safetensors")
    for single, split in zip(*models, strict=True):
        np.testing.assert_allclose(split, single, rtol=TOLERANCE, atol=TOLERANCE)


def test_five_sites_share_out_the_adding(mlp_job, tmp_path):
    """Uncompressed they are one process. Compressed they agree to the bit, and learn."""
    job = write_sites(mlp_job, list("abcde"))
    whole = {"train.batch_size": 200, "train.steps": 3}
    nebula("train", job, "--out", tmp_path / "exact", *settings(whole))
    model, rows = Perceptron(tmp_path), load_file(tmp_path / "train.safetensors")
    for loss in losses(tmp_path / "exact"):
        expected = model.loss_of(*(torch.tensor(rows[key]) for key in ("x", "labels"))) / 200
        assert loss == pytest.approx(expected.item(), rel=TOLERANCE)
        expected.backward()
        model.update()

    out, job = tmp_path / "coded", write_sites(mlp_job, list("abcde"), backward="int3")
    given = {"train.steps": 60, "train.sync_every": 3, "train.sync_delay": 1, "train.fragments": 2}
    nebula("train", job, "--out", out, *settings(given))
    files = list(out.glob("clouds/*/checkpoints/step-60/weights.safetensors"))
    assert (len(files), len({file.read_bytes() for file in files})) == (5, 1)
    assert mlp.score(out / "model/model.onnx", tmp_path / "eval.safetensors")["accuracy"] > 0.8


def test_a_run_with_merges_under_way_moves_to_other_sites(mlp_job, tmp_path):
    out, given = tmp_path / "out", {"train.sync_every": 4, "train.sync_delay": 2}
    nebula("train", write_sites(mlp_job, "ab"), "--out", out, *settings(given))
    for folder in out.glob("clouds/*/checkpoints/step-11"):
        shutil.rmtree(folder)

    def start_of(site, kind):
        return load_file(tmp_path / f"bundles/{site}/start/step-8/{kind}.safetensors")

    move = ["compile", write_sites(mlp_job, "abc"), "--out", tmp_path / "bundles", "--from", out]
    nebula(*move, *settings(given))
    in_flight = [start_of(site, "optimizer")["layer1.weight.in_flight"].any() for site in "abc"]
    assert in_flight == [True, True, False]
    # Only gradients cross from now on, so the sites must start alike.
    shutil.rmtree(tmp_path / "bundles")
    nebula(*move)
    assert len({start_of(site, "weights")["layer1.weight"].tobytes() for site in "abc"}) == 1


def test_a_finished_run_goes_on_with_nothing_under_way(job, tmp_path):
    out = tmp_path / "out"
    given = {"train.sync_every": 4, "train.sync_delay": 1, "train.checkpoint_every": 1}
    for steps in (8, 11):
        values = given | {"train.steps": steps, "train.keep_checkpoints": 0}
        nebula("train", job, "--out", out, *settings(values))
    anchors = (checkpoint(out, step, "optimizer")["layer1.weight.anchor"] for step in (8, 10))
    np.testing.assert_array_equal(*anchors)


def test_the_planner_hides_a_slow_link(job):
    def plan(bandwidth):
        values = {f"link.{index}.bandwidth": bandwidth for index in (0, 1)}
        values |= {f"cloud.{name}.speed": 1e-4 for name in ROWS} | {"train.sync_every": 20}
        found = json.loads(nebula("plan", job, "--json", *settings(values)).stdout)
        return found["fragments"], found["sync_delay"], found["links"][0]["backward"]

    assert plan("10Gbit/s") == (1, 0, "int8")
    assert plan("10bit/s") == (8, 10, "int4(topk(0.125))")


@pytest.mark.parametrize("name", ["int4", pytest.param("svd(0.25)", marks=pytest.mark.soak)])
def test_compressed_clouds_agree_and_learn(name, job, tmp_path):
    out = tmp_path / "out"
    nebula("train", job, "--out", out, *settings({"train.steps": 40, **codec(name)}))
    trained_weights(out, 40)
    assert checkpoint(out, 40, "optimizer")["layer1.weight.residual"].any()
    assert mlp.score(out / "model/model.onnx", tmp_path / "eval.safetensors")["accuracy"] > 0.8


def test_each_phase_takes_its_codec_and_nothing_that_was_dropped_is_lost(job, tmp_path):
    """Exact, then the largest quarter of each row with error feedback, and exact again."""
    phases = '[{from_step = 3, backward = "topk(0.25)"}, {from_step = 8, backward = "none"}]'
    given = codec("none") | {"link.0.phases": phases, "link.1.phases": phases}
    out = tmp_path / "out"
    for steps in (4, 11):
        nebula("train", job, "--out", out, *settings(given | {"train.steps": steps}))

    def send(term, step):
        if term.ndim < 2 or not 3 <= step < 8:
            return term
        rows = term if term.shape[1] >= 16 else term.reshape(term.shape[::-1])
        kept = rows.abs().topk(4).indices
        return torch.zeros_like(rows).scatter(1, kept, rows.gather(1, kept)).reshape(term.shape)

    model, residuals, expected = Perceptron(tmp_path), {}, []
    for step in range(11):
        sums, counts = zip(*(model.loss(step, [cloud]) for cloud in ROWS), strict=True)
        for name, weight in model.weights.items():
            weight.grad = torch.zeros_like(weight)
            for cloud, loss in zip(ROWS, sums, strict=True):
                term = torch.autograd.grad(loss, weight, retain_graph=True)[0]
                term += residuals.get((cloud, name), 0)
                residuals[cloud, name] = term - send(term, step + 1)
                weight.grad += send(term, step + 1) / sum(counts)
        expected.append(sum(sums).item() / sum(counts))
        model.update()
    np.testing.assert_allclose(losses(out), expected, rtol=TOLERANCE)
    assert_trained_as(out, model)
    traffic = [step["wire_bytes"] for step in read_lines(out / "metrics.jsonl")]
    assert traffic[5] < 0.7 * traffic[9]


def run_apart(folder):
    """Runs each bundle with the data that its owner prepared."""
    with socket.create_server(("127.0.0.1", 0)) as port, ExitStack() as running:
        processes = []
        for cloud in ROWS:
            command = [
                tool("neb-run"),
                f"bundles/{cloud}",
                f"--data={cloud}",
                f"--out=runs/{cloud}",
            ]
            dial = f"--peer=home=127.0.0.1:{port.getsockname()[1]}"
            command.append(f"--listen-fd={port.fileno()}" if cloud == "home" else dial)
            started = ranks.started(command, cwd=folder, pass_fds=[port.fileno()])
            processes.append(running.enter_context(started))
        for process in processes:
            assert process.wait(TIMEOUT_SECONDS) == 0, process.stderr.read()


def test_only_adapters_cross_and_only_manifests_leave(job, tmp_path):
    lora = settings({"model.lora.rank": 2, "model.lora.targets": "layer1.weight"})
    given = [*lora]
    for cloud in ROWS:
        nebula("prepare", job, "--cloud", cloud, "--out", tmp_path / cloud)
        (tmp_path / "public" / cloud).mkdir(parents=True)
        shutil.copy(tmp_path / cloud / "manifest.json", tmp_path / "public" / cloud)
        given.append(f"--data=at-{cloud}={tmp_path / 'public' / cloud}")
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()

    plan = json.loads(nebula("plan", job, "--json", *given).stdout)
    assert [cloud["batch_size"] for cloud in plan["clouds"]] == list(SHARES.values())
    # Each link carries three terms: two factors of 2 x 16, and the loss's two sums.
    assert plan["wire_bytes_per_step"] == 2 * 3 * 4 * (2 * 2 * 16 + 2)
    assert [other["changes"] for other in plan["alternatives"]] == ["strategy"]

    nebula("compile", job, "--out", tmp_path / "bundles", *given)
    assert not list(tmp_path.glob("bundles/*/data"))
    run_apart(tmp_path)
    nebula("export", job, tmp_path / "runs/west", "--out", tmp_path / "trained", *given)
    trained = onnx.load(tmp_path / "trained/model/model.onnx").graph.initializer
    before = {weight.name: weight for weight in mlp.build().graph.initializer}
    assert [w.name for w in trained if w.raw_data != before[w.name].raw_data] == ["layer1.weight"]


def test_bad_jobs(job):
    for values, message in [
        ({"train.strategy": "pipeline"}, "a pipeline trains on one data set"),
        ({"data.at-west.cloud": "east"}, 'cloud "east" owns two data sets'),
        ({"data.at-west.share_with": "east"}, "no row leaves its owner"),
        ({"link.1.backward": "int8"}, "give each the same backward codec"),
        ({"cloud.west.site": "home"}, "a cloud that owns data is a site of its own"),
        ({"train.sync_delay": 1}, "train.sync_delay"),
        ({"train.batch_size": 2}, "must be at least 3"),
        ({"data.at-west.train": "absent.safetensors"}, "absent.safetensors"),
    ]:
        result = ranks.run_ranks([tool("neb-compile"), job, "--plan", *settings(values)])
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_updates_need_the_trust_of_every_cloud_that_they_reach_through_a_relay(job, tmp_path):
    partial = settings({"data.at-east.trust": "home", "data.at-west.trust": "[]"})
    said = nebula("compile", job, *partial, "--out", tmp_path / "bundles", status=2).stderr
    assert 'cloud "west" would receive updates made from the data "at-east"' in said
    assert 'trust = ["home", "west"]' in said
    assert said.endswith('trust = ["east", "home"]\n')
    assert "at-home" not in said
