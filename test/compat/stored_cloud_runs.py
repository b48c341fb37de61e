"""Makes the archive of a release's half-finished runs on two clouds, one for each kind of job.

NEBULA_BIN_DIR names that release's tools. Each job's folder holds `bundles` and `runs`, as real
clouds have them, `trained` from `nebula train`, and in `whole` the history of an unbroken run.
"""

import base64
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file

from stored_runs import HERE, ROOT, STEPS, STOPPED_AT, anonymous

TOOLS = Path(os.environ.get("NEBULA_BIN_DIR", ROOT / "build/bin"))
CLOUDS = ("home", "rented")
HISTORY = ("metrics.jsonl", "eval.jsonl")

_JOB = """\
{tables}
[train]
steps = {steps}
batch_size = 8
learning_rate = 0.02
lr_schedule = "constant"
checkpoint_every = {stop}
eval_every = 2
{train}

[[cloud]]
name = "home"
threads = 1
target = "x86-64-v3"
speed = 1

[[cloud]]
name = "rented"
threads = 1
target = "x86-64-v3"
speed = 1

[[link]]
between = ["home", "rented"]
{link}
"""
_MODEL = 'model = { source = "../model.onnx", loss = "cross_entropy" }\n'
_ONE_SET = 'data = { train = "../home.safetensors", eval_fraction = 0.25 }\n'
_TWO_SETS = """\
data = [
  { name = "ours", cloud = "home", train = "../home.safetensors", eval_fraction = 0.25 },
  { name = "theirs", cloud = "rented", train = "../rented.safetensors" },
]
"""
_LORA = """\
model = { source = "../model.onnx", loss = "cross_entropy", lora = { rank = 2, dropout = 0.1 } }
"""
_TWO_MODELS = """\
data = [
  { name = "features", train = "../features.safetensors", eval_fraction = 0.25 },
  { name = "classes", train = "../classes.safetensors", eval_fraction = 0.25 },
]

[[model]]
name = "lower"
source = "../lower.onnx"
cloud = "home"
data = "features"

[[model]]
name = "upper"
source = "../upper.onnx"
loss = "cross_entropy"
cloud = "rented"
from = "lower"
data = "classes"
"""
_EXACT = 'forward = "none"\nbackward = "none"'
# Each job's first tables, its further keys of [train], and those of its link.
JOBS = {
    "pipeline": (_MODEL + _ONE_SET, "micro_batches = 2", _EXACT),
    "lora": (_LORA + _ONE_SET, "micro_batches = 2", _EXACT),
    "models": (_TWO_MODELS, "micro_batches = 2", _EXACT),
    "data": (_MODEL + _TWO_SETS, 'strategy = "data"', _EXACT),
    "outer": (
        _MODEL + _TWO_SETS,
        'strategy = "data"\nsync_every = 3',
        'backward = "int4"\nrtt = "200ms"',
    ),
}
# A run's last step syncs, so only a kill leaves weights that differ from their anchors. It falls
# while the clouds wait for their slow link.
KILLED = "outer"


def write_key(cloud, file):
    """A key that follows from the cloud's name, so that the archive needs to hold none."""
    pkcs8_header = bytes.fromhex("302e020100300506032b657004220420")
    text = base64.b64encode(pkcs8_header + hashlib.sha256(cloud.encode()).digest()).decode()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch(0o600)
    file.write_text(f"-----BEGIN PRIVATE KEY-----\n{text}\n-----END PRIVATE KEY-----\n")


@contextmanager
def _started(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def running_bundles(folder, *flags):
    """The `neb-run` of each cloud, joined on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as port, ExitStack() as running:
        ends = (f"--peer=rented=127.0.0.1:{port.getsockname()[1]}", f"--listen-fd={port.fileno()}")
        processes = []
        for cloud, end in zip(CLOUDS, ends, strict=True):
            command = [TOOLS / "neb-run", f"bundles/{cloud}", f"--out=runs/{cloud}", end, *flags]
            started = _started(command, cwd=folder, pass_fds=[port.fileno()])
            processes.append(running.enter_context(started))
        yield processes


def write_sources(folder):
    sys.path.append(str(ROOT / "test/e2e"))
    import mlp

    onnx.save(mlp.build(), folder / "model.onnx")
    halves = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(mlp.build()))
    onnx.save(halves.extract_model(["x"], ["y1"]), folder / "lower.onnx")
    onnx.save(halves.extract_model(["y1"], ["logits"]), folder / "upper.onnx")
    random = np.random.default_rng(0)
    for cloud in CLOUDS:
        x = random.normal(size=(24, mlp.FEATURES)).astype(np.float32)
        labels = x[:, : mlp.CLASSES].argmax(1)
        save_file({"x": x, "labels": labels}, folder / f"{cloud}.safetensors")
    save_file({"x": x}, folder / "features.safetensors")
    save_file({"labels": labels}, folder / "classes.safetensors")


def _await_checkpoints(runs):
    while not all((runs / cloud / f"checkpoints/step-{STOPPED_AT}").exists() for cloud in CLOUDS):
        time.sleep(0.002)


def write_runs(folder):
    def nebula(command, *flags):
        subprocess.run([TOOLS / "nebula", command, "job.toml", *flags], cwd=folder, check=True)

    nebula("train", "--out=unbroken")
    for cloud in CLOUDS:
        write_key(cloud, folder / f"bundles/.keys/{cloud}.pem")
    nebula("compile", "--out=bundles")
    if folder.name == KILLED:
        with running_bundles(folder, "--slow-links"):
            _await_checkpoints(folder / "runs")
        with _started([TOOLS / "nebula", "train", "job.toml", "--out=trained"], cwd=folder):
            _await_checkpoints(folder / "trained/clouds")
    else:
        stop = f"--set=train.steps={STOPPED_AT}"
        with running_bundles(folder, stop) as processes:
            assert [process.wait() for process in processes] == [0, 0]
        nebula("train", "--out=trained", stop)

    for name in HISTORY:
        for file in (folder / "unbroken").rglob(name):
            kept = folder / "whole" / file.relative_to(folder / "unbroken")
            kept.parent.mkdir(parents=True, exist_ok=True)
            file.rename(kept)
    shutil.rmtree(folder / "unbroken")
    for pattern in ("key.pem", "events.out.*", "timeline.json", "*.log"):
        for spare in folder.rglob(pattern):
            spare.unlink()


if __name__ == "__main__":
    release = subprocess.check_output([TOOLS / "nebula", "--version"], text=True).split()[-1]
    with tempfile.TemporaryDirectory(prefix="nebula-") as scratch:
        write_sources(Path(scratch))
        for name, (tables, train, link) in JOBS.items():
            (folder := Path(scratch, name)).mkdir()
            job = _JOB.format(tables=tables, train=train, link=link, steps=STEPS, stop=STOPPED_AT)
            (folder / "job.toml").write_text(job)
            write_runs(folder)
        held = {file.name for file in Path(scratch).rglob("checkpoints/*")}
        assert held == {f"step-{STOPPED_AT}"}, "a kill came too late; try again"
        with tarfile.open(HERE / f"clouds-{release}.tar.xz", "x:xz") as archive:
            archive.add(scratch, ".", filter=anonymous)
