"""Links whose codecs follow their speed, and the record that repeats such a run."""

import json
import socket
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import namespaces
import ranks
from harness import TIMEOUT_SECONDS, nebula, read_lines, settings, tool

OPEN = {"link.0.forward": "auto", "link.0.backward": "auto", "partition.cuts": "[layer1,layer3]"}
CHOICES = {1: 32, 3: 8, 5: 4, 8: 32}


def compiled(job, name, values):
    nebula("compile", job, *settings(values), "--out", job.parent / name)
    return job.parent / name


def run(bundles, out, *options, hosts=None, status=0):
    """Gives all that the clouds have said."""
    with socket.create_server(("127.0.0.1", 0)) as port, ExitStack() as running:
        address = f"127.0.0.1:{port.getsockname()[1]}"
        own = {"rented": f"--listen-fd={port.fileno()}"}
        if hosts:
            address = f"{namespaces.ADDRESSES['rented']}:7400"
            own["rented"] = f"--listen={address}"
        own["home"] = f"--peer=rented={address}"
        processes = []
        for cloud, option in own.items():
            command = ["ip", "netns", "exec", hosts[cloud]] if hosts else []
            command += [tool("neb-run"), bundles / cloud, f"--out={out / cloud}", option, *options]
            started = ranks.started(command, pass_fds=[port.fileno()])
            processes.append(running.enter_context(started))
        statuses = [process.wait(TIMEOUT_SECONDS) for process in processes]
        said = "".join(process.stderr.read() for process in processes)
    assert statuses == [status, status], said
    return said


def choices(folder):
    return {it["step"]: it["bits"]["home/rented"] for it in read_lines(folder / "codecs.jsonl")}


def state(out, step):
    files = sorted(out.glob(f"*/checkpoints/step-{step}/*.safetensors"))
    assert len(files) == 4
    return [file.read_bytes() for file in files]


def test_a_record_sets_each_steps_codec_and_a_resumed_run_keeps_to_it(mlp_job, tmp_path):
    steps = {"train.steps": 9, "train.lr_schedule": "constant", "train.checkpoint_every": 3}
    bundles = compiled(mlp_job, "open", OPEN | steps)
    assert json.loads((bundles / "plan.json").read_text())["links"][0]["adapts"]
    record = tmp_path / "record.jsonl"
    lines = ({"step": step, "bits": {"home/rented": bits}} for step, bits in CHOICES.items())
    record.write_text("".join(json.dumps(line) + "\n" for line in lines))

    said = run(bundles, tmp_path / "whole", f"--replay={record}")
    assert 'step 5: the link to cloud "rented" is slow, so its codec is now int4' in said
    assert choices(tmp_path / "whole/home") == choices(tmp_path / "whole/rented") == CHOICES
    metrics = read_lines(tmp_path / "whole/home/metrics.jsonl")
    errors = [step["codec_error.forward.home.rented"] for step in metrics]
    assert errors[:2] == errors[7:] == [0, 0]
    assert all(0.002 < error < 0.01 for error in errors[2:4])
    assert all(0.04 < error < 0.16 for error in errors[4:7])

    # Both ends have learned the same of what crossed, with no word between them.
    ends = [load_file(it) for it in tmp_path.glob("whole/*/checkpoints/step-9/optimizer.*")]
    names = [name for name in ends[0] if name.startswith("neb.channels.")]
    assert len(names) == 4
    for name in names:
        assert ends[0][name].any()
        assert ends[0][name] == pytest.approx(ends[1][name], rel=1e-4, abs=1e-3)

    # With 32 bits it is the job without a codec.
    fixed = compiled(mlp_job, "fixed", steps | {"partition.cuts": OPEN["partition.cuts"]})
    run(fixed, tmp_path / "plain", "--set=train.steps=2")
    plain = read_lines(tmp_path / "plain/home/metrics.jsonl")
    assert [it["loss"] for it in plain] == pytest.approx([it["loss"] for it in metrics[:2]], 1e-6)
    assert "no link of this job" in run(fixed, tmp_path / "refused", f"--replay={record}", status=2)
    for wrong in ('"home/far": 8', '"home/rented": 16'):
        bad = tmp_path / "bad.jsonl"
        bad.write_text(record.read_text().replace('"home/rented": 8', wrong))
        assert "bad.jsonl:2: should" in run(bundles, tmp_path / "no", f"--replay={bad}", status=2)

    # The steps since the checkpoint are lost, and so is one cloud's record of them.
    expected = state(tmp_path / "whole", 9)
    run(bundles, tmp_path / "parts", f"--replay={record}", "--set=train.steps=3")
    (tmp_path / "parts/rented/codecs.jsonl").write_bytes(record.read_bytes())
    (tmp_path / "parts/home/codecs.jsonl").unlink()
    run(bundles, tmp_path / "parts")
    assert state(tmp_path / "parts", 9) == expected


@pytest.mark.parametrize(
    ("values", "adapts"),
    [
        ({}, True),
        ({"link.0.adapt": "false"}, False),
        ({"link.0.bandwidth": "10Mbit/s"}, False),
        ({"link.0.bandwidth": "10Mbit/s", "link.0.adapt": "true"}, True),
        ({"link.0.backward": "int8"}, False),
    ],
    ids=str,
)
def test_which_links_adapt(mlp_job, values, adapts):
    printed = ranks.run_ranks(
        [tool("neb-compile"), mlp_job, "--print-job", *settings(OPEN | values)]
    )
    assert json.loads(printed.stdout)["link"][0]["adapt"] == adapts


def test_a_link_with_its_own_codecs_cannot_adapt(mlp_job):
    refused = nebula("plan", mlp_job, "--set=link.0.adapt=true", status=2)
    assert "remove adapt, or else forward, backward and phases" in refused.stderr


@pytest.fixture
def slow_hosts():
    with ExitStack() as stack:
        try:
            yield stack.enter_context(namespaces.two_hosts("1mbit"))
        except namespaces.Unavailable as reason:
            pytest.skip(str(reason))


@pytest.fixture
def wide_job(mlp_job, tmp_path):
    """Each step sends 77 kB each way, and computes next to nothing."""
    rows = load_file(tmp_path / "train.safetensors")
    tripled = {name: np.concatenate([tensor] * 3) for name, tensor in rows.items()}
    save_file(tripled, tmp_path / "train.safetensors")
    return mlp_job


WIDE_STEPS = OPEN | {"train.batch_size": 600, "train.steps": 12, "train.micro_batches": 1}


@pytest.mark.soak
def test_a_slow_link_is_found_out_and_the_run_replays(wide_job, tmp_path, slow_hosts):
    bundles = compiled(wide_job, "open", WIDE_STEPS)
    run(bundles, tmp_path / "slow", hosts=slow_hosts)
    assert min(choices(tmp_path / "slow/home").values()) < 32
    run(bundles, tmp_path / "fast", f"--replay={tmp_path / 'slow/home/codecs.jsonl'}")
    assert state(tmp_path / "fast", 12) == state(tmp_path / "slow", 12)


@pytest.mark.soak
def test_a_link_that_is_slower_than_stated_stays_and_is_named(wide_job, tmp_path, slow_hosts):
    values = {"link.0.bandwidth": "1Gbit/s", "link.0.forward": "none", "link.0.backward": "none"}
    said = run(compiled(wide_job, "stated", WIDE_STEPS | values), tmp_path, hosts=slow_hosts)
    assert "and the plan is for 1 Gbit/s; correct its bandwidth" in said
    assert not (tmp_path / "home/codecs.jsonl").exists()
