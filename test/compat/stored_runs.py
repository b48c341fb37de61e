"""Makes the archive of the present format versions: what a user has after half a run."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
STOPPED_AT, STEPS = 4, 8

JOB = f"""\
[model]
source = "model.onnx"
loss = "cross_entropy"

[data]
train = "train.safetensors"
eval_fraction = 0.25

[train]
steps = {STEPS}
batch_size = 8
micro_batches = 2
learning_rate = 0.02
lr_schedule = "constant"
dropout = false

[[cloud]]
name = "home"
threads = 1
target = "x86-64-v3"
"""
SECOND_CLOUD = """
[[cloud]]
name = "rented"
threads = 1
target = "x86-64-v3"

[[link]]
between = ["home", "rented"]
"""


def present_archive():
    """Its name holds the versions of the bundle and the run folder."""
    header = (ROOT / "runtime/format/Versions.h").read_text()
    versions = dict(re.findall(r"k(\w+)Version = (\d+)", header))
    return HERE / f"bundle-{versions['Bundle']}-run-{versions['RunFolder']}.tar.xz"


def write_runs(folder):
    sys.path.append(str(ROOT / "test/e2e"))
    import mlp

    def run(program, *arguments):
        tools = Path(os.environ.get("NEBULA_BIN_DIR", ROOT / "build/bin"))
        subprocess.run([tools / program, *arguments], cwd=folder, check=True)

    onnx.save(mlp.build(), folder / "model.onnx")
    features = np.random.default_rng(0).normal(size=(40, mlp.FEATURES)).astype(np.float32)
    save_file({"x": features, "labels": features[:, :3].argmax(1)}, folder / "train.safetensors")
    (folder / "one.toml").write_text(JOB)
    (folder / "two.toml").write_text(JOB + SECOND_CLOUD)

    stop = f"--set=train.steps={STOPPED_AT}"
    run("nebula", "compile", "one.toml", "--out=bundles")
    run("neb-run", "bundles/home", "--out=run", stop)
    run("nebula", "train", "two.toml", "--out=trained", stop)
    run("nebula", "train", "two.toml", "--out=whole")
    lines = (folder / "whole/metrics.jsonl").read_text().splitlines()
    (folder / "losses.json").write_text(json.dumps([json.loads(line)["loss"] for line in lines]))
    # Private keys stay out of the repository, and `nebula train` makes new ones.
    for spare in ("whole", "trained/logs", "trained/bundles/home", "trained/bundles/rented"):
        shutil.rmtree(folder / spare)
    for events in folder.rglob("events.out.*"):
        events.unlink()


def unpack(file, folder):
    with tarfile.open(file) as archive:
        # Debian 12's Python has no filters.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


if __name__ == "__main__":
    # The runs record where they were made, so that is nobody's home folder.
    with tempfile.TemporaryDirectory(prefix="nebula-") as scratch:
        write_runs(Path(scratch))
        with tarfile.open(present_archive(), "x:xz") as archive:
            archive.add(scratch, ".", filter=anonymous)
