"""`neb-run` as its user meets it: signals, crashes, settings, profiles, and what crosses a link."""

import contextlib
import json
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from bare_clouds import Job, Run, tls_context
from harness import tool, wait_until

# A slowed step takes long enough that a test can act between two of them.
STEPS = 60
LINK = ("link.0.bandwidth=8Mbit/s", "link.0.rtt=10ms")
SLOW = ("--slow-links", f"--set=train.steps={STEPS}", "--set=train.checkpoint_every=10")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), settings=LINK)


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory):
    with Run(job, tmp_path_factory.mktemp("undisturbed"), *SLOW, "--profile") as run:
        return run.finish()


def assert_same_training(run, undisturbed):
    assert run.final_state(STEPS) == undisturbed.final_state(STEPS)
    assert run.metrics("loss") == undisturbed.metrics("loss")
    assert run.metrics("step", "rented") == list(range(1, STEPS + 1))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signalled_cloud_saves_and_the_other_waits_for_it(job, undisturbed, tmp_path, number):
    with Run(job, tmp_path, *SLOW) as run:
        run.start()
        run.reach(3)
        run.processes["rented"].send_signal(number)
        run.expect_exit(75, "rented")
        stopped_at = len(run.lines("rented"))
        run.start("rented")
        run.expect_exit(0)
        assert f"resuming from the checkpoint of step {stopped_at}\n" in run.log("home")
        assert_same_training(run, undisturbed)


def test_a_stop_before_any_periodic_checkpoint_outlives_a_mistyped_folder(job, tmp_path):
    with Run(job, tmp_path, "--slow-links", "--set=train.checkpoint_every=0") as run:
        run.start()
        run.reach(3)
        run.processes["rented"].send_signal(signal.SIGHUP)
        for cloud in ("home", "rented"):
            run.processes[cloud].send_signal(signal.SIGTERM)
            run.expect_exit(75, cloud)
        saved = list(tmp_path.glob("home/checkpoints/step-*"))
        (tmp_path / "rented").rename(tmp_path / "aside")
        run.start()
        run.expect_exit(2)
        assert saved and list(tmp_path.glob("home/checkpoints/step-*")) == saved


def test_a_forgotten_setting_is_named(job, tmp_path):
    for flags in (["--set=train.steps=2", "--set=train.clip_norm=3"], ["--set=train.steps=4"]):
        with Run(job, tmp_path, *flags) as run:
            run.finish()
    assert "train.clip_norm was 3, and is now 1\n" in run.log("rented")


def test_a_survivor_names_a_killed_cloud_and_goes_on_when_it_returns(job, undisturbed, tmp_path):
    with Run(job, tmp_path, *SLOW) as run:
        run.start()
        run.reach(15)
        run.kill("home")
        wait_until(lambda: 'warning: waiting for cloud "home"' in run.log("rented"))
        run.start("home")
        run.expect_exit(0)
        assert_same_training(run, undisturbed)


def test_a_mirror_replaces_a_deleted_run_folder(undisturbed, tmp_path):
    settings = [*LINK, "cloud.rented.mirror_to=home", "train.mirror_every=10"]
    with Run(Job(tmp_path, settings=settings), tmp_path / "run", *SLOW) as run:
        run.start()
        wait_until(lambda: "mirrored step" in run.log("home"))
        run.kill("rented")
        shutil.rmtree(run.folder / "rented")
        run.start("rented")
        run.expect_exit(0)
    assert "gets it from its mirror" in run.log("rented")
    assert run.final_state(STEPS) == undisturbed.final_state(STEPS)
    at_home = run.folder / f"home/mirrors/rented/checkpoints/step-{STEPS}/weights.safetensors"
    assert at_home.read_bytes() == run.final_state(STEPS)["rented", "weights.safetensors"]


def test_a_finished_run_exits_without_its_peers(job, undisturbed):
    summary = (undisturbed.folder / "home/summary.json").read_text()
    with Run(job, undisturbed.folder, *SLOW) as again:
        again.start("home")
        again.expect_exit(0, "home")
    assert (undisturbed.folder / "home/summary.json").read_text() == summary
    assert json.loads(summary)["peak_memory_bytes"]["home"] > 1_000_000


def test_a_slowed_link_is_no_faster_than_the_job_states(undisturbed):
    # Data stays home, so a micro-batch goes out and back twice.
    assert min(undisturbed.metrics("seconds")) >= 2 * 0.010
    sent_bits = 8 * sum(undisturbed.metrics("sent_bytes"))
    assert sum(undisturbed.metrics("seconds")) >= STEPS * 0.010 + sent_bits / 8e6


def test_a_profile_shows_stages_ops_and_transfers(undisturbed):
    events = json.loads((undisturbed.folder / "rented/trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["cat"] for span in spans} == {"stage", "op", "transfer"}
    assert all(span["dur"] >= 0 for span in spans)
    steps = {span["args"]["step"] for span in spans if span["cat"] == "stage"}
    assert steps == set(range(STEPS + 1))


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
@pytest.mark.parametrize("warmup", [0, 3, 12])
def test_learning_rates_are_those_of_transformers(job, tmp_path, schedule, warmup):
    import torch
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-3)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = get_scheduler(name, optimizer, warmup, num_training_steps=10)
    expected = []
    for _ in range(10):
        expected.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()

    flags = f"--set=train.lr_schedule={schedule}", f"--set=train.warmup_steps={warmup}"
    with Run(job, tmp_path, *flags) as run:
        assert run.finish().metrics("learning_rate") == pytest.approx(expected, rel=1e-12)


def test_a_diverging_run_stops_every_cloud_and_names_the_step(job, tmp_path):
    with Run(job, tmp_path, "--set=train.learning_rate=3e38") as run:
        run.start()
        run.expect_exit(1)
        for cloud in job.clouds:
            assert f"error: step {len(run.lines('home')) + 1}: the " in run.log(cloud)


def test_eight_clouds_train_as_one_does(tmp_path):
    losses, weights = [], []
    for clouds in (["home"], ["home", *(f"cloud{i}" for i in range(7))]):
        folder = tmp_path / str(len(clouds))
        with Run(Job(folder, clouds, layers=10), folder / "run") as run:
            losses.append(run.finish().metrics("loss"))
        files = run.folder.glob("*/checkpoints/step-10/weights.safetensors")
        shares = [load_file(file) for file in files]
        assert len(shares) == len(clouds) and all(shares)
        weights.append({name: weight for share in shares for name, weight in share.items()})
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    for name, weight in weights[0].items():
        np.testing.assert_allclose(weights[1][name], weight, atol=1e-5)


def test_keygen_keeps_a_key_that_exists(tmp_path):
    command = [tool("neb-run"), "--keygen", tmp_path / "key.pem"]
    printed = subprocess.check_output(command, text=True)
    assert subprocess.check_output(command, text=True) == printed
    der = ["openssl", "pkey", "-in", tmp_path / "key.pem", "-pubout", "-outform", "DER"]
    assert printed == f"ed25519:{subprocess.check_output(der)[-32:].hex()}\n"


class DecryptedRun(Run):
    """Home dials a relay that holds both of the test's keys, and keeps what home sends."""

    def __init__(self, job, folder):
        super().__init__(job, folder)
        self.ports["relay"] = socket.create_server(("127.0.0.1", 0))
        self.plaintext = b""
        threading.Thread(target=self.relay, daemon=True).start()

    def port_of(self, cloud):
        return super().port_of("relay")

    def context(self, protocol, cloud):
        return tls_context(protocol, self.job.folder / f"bundles/{cloud}/key.pem", self.folder)

    def relay(self):
        server = self.context(ssl.PROTOCOL_TLS_SERVER, "rented")
        client = self.context(ssl.PROTOCOL_TLS_CLIENT, "home")
        with (
            server.wrap_socket(self.ports["relay"].accept()[0], server_side=True) as home,
            client.wrap_socket(socket.create_connection(self.ports["rented"].getsockname())) as far,
        ):
            for end in (home, far):
                end.settimeout(0.002)
            while True:
                for source, target in ((home, far), (far, home)):
                    with contextlib.suppress(TimeoutError):
                        if not (data := source.recv(1 << 16)):
                            return
                        self.plaintext += data if source is home else b""
                        target.sendall(data)

    def frames(self):
        """As `protoc` prints them."""
        root, rest = Path(__file__).parents[2], self.plaintext
        messages = []
        while rest:
            end = 4 + int.from_bytes(rest[:4], "little")
            messages.append(rest[4:end])
            rest = rest[end:]
        decode = ["protoc", "-I", root, "--decode=neb.proto.Frame", "runtime/format/Wire.proto"]
        return "".join(subprocess.check_output(decode, input=m).decode() for m in messages[1:])


@pytest.mark.parametrize("shared", [False, True])
def test_ids_and_labels_reach_another_cloud_only_if_shared(tmp_path, shared):
    sharing = ['data.share_with=["rented"]'] if shared else []
    job = Job(tmp_path, settings=["train.steps=2", *sharing])
    with DecryptedRun(job, tmp_path / "run") as run:
        frames = run.finish().frames()
    # Integers travel packed, with a field `bits`, and this model has no others.
    assert "tensors {" in frames
    assert ("bits:" in frames) == shared
    folders = tmp_path / "bundles/rented", tmp_path / "run/rented"
    stored = b"".join(p.read_bytes() for f in folders for p in f.rglob("*") if p.is_file())
    # The same search finds both in the owner's folder.
    at_home = b"".join(p.read_bytes() for p in (tmp_path / "bundles/home/data").iterdir())
    for secret in (job.ids[0], job.labels[:32]):
        forms = [secret.astype(dtype).tobytes() for dtype in ("uint16", "int32", "int64")]
        assert any(form in at_home for form in forms)
        assert not any(form in stored + run.plaintext for form in forms)


@pytest.mark.soak
def test_memory_stays_flat_over_20000_steps(job, tmp_path):
    def resident_bytes(run):
        pages = (
            Path(f"/proc/{p.pid}/statm").read_text().split()[1] for p in run.processes.values()
        )
        return sum(map(int, pages)) * 4096

    with Run(job, tmp_path, "--set=train.steps=1000000", "--set=train.eval_every=500") as run:
        run.start()
        run.reach(2000, poll_seconds=0.5)
        early = resident_bytes(run)
        run.reach(22000, poll_seconds=2)
        late = resident_bytes(run)
    print(f"resident bytes of both clouds: {early} at step 2000, {late} at step 22000")
    assert late < early + 2_000_000
