"""A long run between two network namespaces, under the faults that real clouds suffer."""

import contextlib
import random
import shutil
import subprocess
import time

import pytest

from bare_clouds import Job, Run
from harness import wait_until
from namespaces import ADDRESSES, INTERFACE, Unavailable, counted_bytes, two_hosts

pytestmark = pytest.mark.soak

STEPS = 2000
RATE = ("tbf", "rate", "5mbit", "burst", "4kb", "latency", "100ms")


def call(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


class NamespacedRun(Run):
    """Home only dials out. The rented cloud writes to a small disk of its own."""

    def __enter__(self):
        self.disk = self.folder / "rented"
        self.disk.mkdir()
        with contextlib.ExitStack() as cleanup:
            try:
                self.namespaces = cleanup.enter_context(two_hosts())
            except Unavailable as reason:
                pytest.skip(str(reason))
            self.set_queues(*RATE)
            call("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", self.disk)
            cleanup.callback(call, "umount", self.disk)
            self.cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        super().__exit__()
        self.cleanup.close()

    def inside(self, cloud, *command):
        call("ip", "netns", "exec", self.namespaces[cloud], *command)

    def set_queues(self, *discipline):
        for cloud in ADDRESSES:
            self.inside(cloud, "tc", "qdisc", "replace", "dev", INTERFACE, "root", *discipline)

    def command(self, cloud, neb_run):
        address = f"{ADDRESSES['rented']}:7400"
        flag = f"--peer=rented={address}" if cloud == "home" else f"--listen={address}"
        return ["ip", "netns", "exec", self.namespaces[cloud], *neb_run, flag]

    def go_on(self, steps):
        self.reach(len(self.lines("home")) + steps, poll_seconds=0.1)

    def seconds_to_next_step(self):
        """Metrics may first be cut back to a checkpoint, so this waits for a line to be added."""
        start, fewest = time.monotonic(), len(self.lines("home"))
        while (count := len(self.lines("home"))) <= fewest:
            assert time.monotonic() < start + 120, self.log("home")
            fewest = count
            time.sleep(0.05)
        return time.monotonic() - start


def crash(run, dice):
    cloud = dice.choice(run.job.clouds)
    run.kill(cloud)
    time.sleep(dice.choice([0.2, 0.5, 3]))
    run.start(cloud)
    return run.seconds_to_next_step()


def partition(run, _):
    run.set_queues("pfifo", "limit", "0")
    time.sleep(60)
    assert 'waiting for cloud "rented"' in run.log("home").splitlines()[-1]
    run.set_queues(*RATE)
    return run.seconds_to_next_step()


def reset_connection(run, dice):
    mended = run.log("home").count("again")
    run.inside(dice.choice(run.job.clouds), "ss", "--kill", "--tcp", "state", "established")
    wait_until(lambda: run.log("home").count("again") > mended)
    return run.seconds_to_next_step()


def fill_disk(run, _):
    with pytest.raises(OSError, match="No space left"):
        (run.disk / "ballast").write_bytes(bytes(16 << 20))
    run.go_on(100)
    assert "No space left" in run.log("rented")
    (run.disk / "ballast").unlink()
    return run.seconds_to_next_step()


def lose_disk(run, _):
    wait_until(lambda: "mirrored step" in run.log("home"))
    run.kill("rented")
    time.sleep(0.2)
    for entry in run.disk.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    fetched = run.log("rented").count("gets it from its mirror")
    run.start("rented")
    seconds = run.seconds_to_next_step()
    wait_until(lambda: run.log("rented").count("gets it from its mirror") > fetched)
    return seconds


def test_reported_traffic_agrees_with_the_interface(tmp_path):
    job = Job(tmp_path, settings=["train.steps=50", "train.batch_size=250", "data.eval="])
    with NamespacedRun(job, tmp_path / "run") as run:
        run.finish()
        carried = counted_bytes(run.namespaces["home"])
        reported = sum(run.metrics("wire_bytes"))
    print(f"reported {reported} of {carried} bytes")
    assert 0.9 * carried < reported < carried


@pytest.mark.parametrize("is_mirrored", [False, True], ids=["plain", "mirrored"])
def test_faults_leave_the_weights_bit_identical(tmp_path, is_mirrored):
    settings = [f"train.steps={STEPS}", "train.checkpoint_every=20", "link.0.bandwidth=5Mbit/s"]
    if is_mirrored:
        settings += ["cloud.rented.mirror_to=home", "train.mirror_every=30"]
    job = Job(tmp_path, settings=settings)
    with Run(job, tmp_path / "undisturbed") as undisturbed:
        undisturbed.finish()

    dice = random.Random(0)
    faults = [crash] * 20 + [reset_connection] * 5 + [partition, fill_disk]
    dice.shuffle(faults)
    if is_mirrored:
        faults.insert(10, lose_disk)
        faults.append(lose_disk)
    with NamespacedRun(job, tmp_path / "faulty") as run:
        run.start()
        recoveries = []
        for fault in faults:
            run.go_on(dice.randrange(1, 60))
            recoveries.append((fault(run, dice), fault.__name__))
        run.expect_exit(0)
        assert run.final_state(STEPS) == undisturbed.final_state(STEPS)
        assert run.metrics("loss") == undisturbed.metrics("loss")
    print("slowest recovery: {:.1f} s, after {}".format(*max(recoveries)))
    assert max(recoveries)[0] < 10
