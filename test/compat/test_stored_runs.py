"""What earlier releases stored opens, and trains on as it would have."""

import json
import platform
import subprocess
import tarfile

import pytest

from harness import losses, nebula, tool
from stored_runs import HERE, STEPS, STOPPED_AT, present_archive

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundles are x86-64")


@pytest.fixture(params=sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        # Debian 12's Python has no filters.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    return tmp_path


def assert_finished_as_expected(stored, out):
    expected = json.loads((stored / "losses.json").read_text())
    assert losses(stored / out) == pytest.approx(expected, abs=1e-5)


def test_the_present_versions_have_an_archive():
    assert present_archive().exists()


def test_a_bundle_resumes_its_run_and_exports(stored):
    command = [tool("neb-run"), "bundles/home", "--out=run"]
    subprocess.run(command, cwd=stored, check=True)
    assert_finished_as_expected(stored, "run")
    nebula("export", "one.toml", "run", f"--step={STOPPED_AT}", "--out=exported", cwd=stored)
    assert (stored / "exported/model/model.onnx").exists()


@pytest.mark.parametrize("is_replanned", [False, True], ids=["as stored", "under another plan"])
def test_a_training_folder_resumes(is_replanned, stored):
    if is_replanned:
        record = json.loads((stored / "trained/run.json").read_text())
        (stored / "trained/run.json").write_text(json.dumps(record | {"plan_hash": "0" * 64}))
    result = nebula("train", "two.toml", "--out=trained", cwd=stored)
    assert f"Resuming after step {STOPPED_AT}" in result.stderr
    assert_finished_as_expected(stored, "trained")
    assert json.loads((stored / "trained/summary.json").read_text())["steps"] == STEPS
