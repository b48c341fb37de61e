"""A run of `nebula run` whose machines change under it."""

import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import onnx_training
from harness import losses, nebula, read_lines, settings, write_job
from remote_runs import SLOW, states, status
from test_several_models import streams, write_streams  # noqa: F401

pytestmark = pytest.mark.soak

STEPS, MIRROR_EVERY, WIDTH = 800, 10, 128
TRAIN = {"steps": STEPS, "optimizer": "adamw", "learning_rate": 2e-4, "micro_batches": 2}
TRAIN |= {"mirror_every": MIRROR_EVERY, "eval_every": 20, "peer_timeout": "5min"}


@pytest.fixture
def run(tmp_path):
    """Nine layers, which with their gradients and AdamW's moments take 2 MB."""
    torch.manual_seed(0)
    hidden = [part for _ in range(8) for part in (nn.Tanh(), nn.Linear(WIDTH, WIDTH))]
    model = nn.Sequential(nn.Linear(5, WIDTH), *hidden, nn.Tanh(), nn.Linear(WIDTH, 3))
    rows, evaluation = onnx_training.points(800), onnx_training.points(16)
    return onnx_training.Run(tmp_path, model, rows, evaluation=evaluation, train=TRAIN)


def write(run, home, **others):
    """Home is linked to each of the `others`, and no link is compressed."""
    clouds = {"home": home, **others}
    return write_job(
        run.job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "train.safetensors", "eval": "eval.safetensors"},
        train=run.train,
        cloud=[{"name": name, "threads": 1, **keys} for name, keys in clouds.items()],
        link=[{"between": ["home", it], "forward": "none", "backward": "none"} for it in others],
    )


def shares(out):
    """The names of the weights that each cloud trains."""
    plan = json.loads((out / "bundles/plan.json").read_text())
    return {cloud["name"]: set(cloud["trained"]["names"]) for cloud in plan["clouds"]}


def start(hosts, job, out, *arguments):
    hosts.slow(SLOW / 2)
    command = hosts.start(job, out, *arguments)
    command.wait_until(lambda: f"/{STEPS}  loss" in command.said)
    return command


def step_gone_on_from(command):
    return int(re.findall(r"Going on after step (\d+)", command.said)[-1])


def assert_matches_pytorch(run, out):
    steps = read_lines(out / "metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    expected = [loss for loss, _, _ in run.train_in_pytorch()]
    print("largest difference from PyTorch:", np.abs(np.subtract(losses(out), expected)).max())
    np.testing.assert_allclose(losses(out), expected, rtol=0, atol=1e-4)
    evaluations = read_lines(out / "eval.jsonl")
    assert [line["step"] for line in evaluations] == list(range(0, STEPS + 1, 20))
    assert evaluations[-1]["loss"] == pytest.approx(run.loss_of(run.evaluation).item(), abs=1e-4)


@pytest.mark.parametrize("home", [{}, {"ssh": "office"}], ids=["home here", "home far"])
def test_clouds_join_are_lost_and_are_replaced(home, run, hosts, tmp_path):
    for name in ["first", "second", "small", *home.values()]:
        hosts.add(name)
    home, rented, out = (
        home | {"memory": "1.5MB"},
        {"ssh": "first", "memory": "1.5MB"},
        tmp_path / "out",
    )
    two = start(hosts, write(run, home, rented=rented), out)
    two.wait_for_steps(25)
    before, reached = shares(out), len(losses(out))

    three = start(hosts, write(run, home, rented=rented, far={"ssh": "second"}), out)
    two.finish(75)
    assert step_gone_on_from(three) >= reached
    assert shares(out).keys() == {"home", "rented", "far"}
    # A cloud that stays is sent its code, and four floats for each weight that is new to it.
    sent = 1000 * float(re.search(r'([\d.]+) kB to cloud "rented"', three.said)[1])
    new = shares(out)["rented"] - before["rented"]
    assert new != shares(out)["rented"]
    assert sent < 50_000 + 16 * sum(run.model.get_parameter(name).numel() for name in new)
    three.wait_for_steps(3 * MIRROR_EVERY)
    three.wait_until(lambda: status(out)["mirror"]["step"] > step_gone_on_from(three))

    mirrored, held = status(out)["mirror"]["step"], shares(out)["far"]
    hosts["second"].lose()
    three.wait_until(lambda: states(out)["far"] == "unreachable")
    last = start(
        hosts, write(run, home, rented=rented, far={"ssh": "small", "memory": "400kB"}), out
    )
    three.finish(75)
    assert step_gone_on_from(last) >= mirrored
    assert 0 < len(shares(out)["far"]) < len(held)
    hosts.slow(0)
    assert last.finish().endswith("first, small.\n")
    assert_matches_pytorch(run, out)


def test_the_others_go_on_without_a_cloud_that_stays_away_if_they_can(run, hosts, tmp_path):
    first, second, out = hosts.add("first"), hosts.add("second"), tmp_path / "out"
    rented = {"ssh": "first", "away_after": "2s"}
    far = {"ssh": "second", "away_after": "2s", "memory": "500kB"}
    job = write(run, {"memory": "1MB"}, rented=rented, far=far)
    command = start(hosts, job, out)
    command.wait_until(lambda: status(out)["mirror"])

    first.cable.cut()
    command.wait_until(lambda: 'cannot go on without cloud "rented"' in command.said)
    assert "more than its memory" in command.said
    assert "--set" not in command.said
    first.cable.is_cut = False
    command.wait_for_steps(5)
    assert "Going on after" not in command.said

    second.cable.cut()
    command.wait_until(lambda: "Going on after" in command.said)
    assert 'cloud "far" stays away, so the run goes on without it' in command.said
    assert shares(out).keys() == {"home", "rented"}
    command.wait_for_steps(5)
    assert states(out) == {"home": "running", "rented": "running", "far": "left out"}

    # The worker that was cut off still waits there, with its old plan.
    (stale,) = second.workers()
    second.cable.is_cut = False
    earlier, command = command, start(hosts, job, out)
    earlier.finish(75)
    assert shares(out).keys() == {"home", "rented", "far"}
    assert stale not in second.workers()
    hosts.slow(0)
    command.finish()
    assert_matches_pytorch(run, out)


@pytest.mark.parametrize(
    ("home", "rented"),
    [({}, {"mirror_to": "home"}), ({}, {}), ({"away_after": "1s"}, {})],
    ids=["new plan", "same plan", "same plan, and either may leave"],
)
def test_a_data_parallel_cloud_leaves_with_its_rows(home, rented, mlp_job, hosts, tmp_path):
    gpu, out = hosts.add("gpu"), tmp_path / "out"
    job = write_job(
        mlp_job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data=[
            {"name": "ours", "train": "train.safetensors", "eval": "eval.safetensors"},
            {"name": "theirs", "train": "eval.safetensors", "cloud": "rented"},
        ],
        train={"steps": STEPS, "strategy": "data", "learning_rate": 0.01, "mirror_every": 10},
        cloud=[
            {"name": "home", **home},
            {"name": "rented", "ssh": "gpu", "away_after": "1s", **rented},
        ],
        link=[{"between": ["home", "rented"]}],
    )
    command = start(hosts, job, out)
    command.wait_until(lambda: status(out)["mirror"])
    gpu.lose()
    command.finish()
    steps = read_lines(out / "metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    log = read_lines(out / "clouds/home/sites.jsonl")
    left_after = step_gone_on_from(command) if rented else log[-1]["after_step"]
    assert 10 <= left_after == sum(step["wire_bytes"] > 0 for step in steps)
    assert command.said.count("Compiling") == 1 + bool(rented)
    assert json.loads((out / "summary.json").read_text())["eval"]["accuracy"] > 0.8


@pytest.mark.usefixtures("streams")
def test_a_cloud_that_only_streams_comes_and_goes_under_one_plan(hosts, tmp_path):
    east, out = hosts.add("east"), tmp_path / "out"
    values = {"cloud.east.ssh": "east", "cloud.east.away_after": "1s", "train.mirror_every": 20}
    values |= {"train.steps": 10**6, "train.peer_timeout": "5min"}
    command = hosts.start(write_streams(tmp_path), out, *settings(values))
    command.wait_for_steps(1)
    command.wait_until(lambda: status(out)["mirror"])
    east.cable.cut()
    command.wait_until(lambda: 'cloud "east" is away' in command.said)
    command.wait_for_steps(100)
    east.cable.is_cut = False
    command.wait_until(lambda: "joins at step" in command.said)
    command.wait_until(lambda: "loss.east" in read_lines(out / "metrics.jsonl")[-1])
    nebula("stop", out)
    assert command.finish(75).count("Compiling") == 1
    steps = read_lines(out / "metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, status(out)["mirror"]["step"] + 1))
    assert sum("loss.east" not in step for step in steps) >= 50
