"""Starts, finds and compares clouds of several ranks."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from harness import TIMEOUT_SECONDS, checkpoint, losses, settings, tool
from nebula.job import Cloud
from nebula.training import mpirun

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")


def launcher(count):
    return mpirun.command(Cloud("test", replicas=count))


def compile_job(job, out, values):
    subprocess.run([tool("neb-compile"), job, "--out", out, *settings(values)], check=True)
    return out


def run_ranks(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


@contextmanager
def started(command, **options):
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, process_group=0, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for file in files for word in file.read_text().split()]
    return children + [later for child in children for later in descendants(child)]


def find_rank(ancestor, cloud, rank):
    """The process id of one of `ancestor`'s ranks."""
    for pid in descendants(ancestor):
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        environment = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        if Path(words[1]).name == cloud and b"PMIX_RANK=%d" % rank in environment:
            return pid
    raise LookupError(f"{cloud} has no rank {rank}")


def assert_same_run(out, expected, step, tolerance):
    np.testing.assert_allclose(losses(out), losses(expected), rtol=tolerance)
    for kind in ("weights", "optimizer"):
        found, wanted = checkpoint(out, step, kind), checkpoint(expected, step, kind)
        assert found.keys() == wanted.keys() != set()
        for name, tensor in wanted.items():
            scale = tolerance * np.abs(tensor).max()
            np.testing.assert_allclose(found[name], tensor, rtol=0, atol=scale, err_msg=name)
