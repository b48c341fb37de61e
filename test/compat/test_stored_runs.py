"""What earlier releases stored opens, and trains on as it would have."""

import json
import platform
import subprocess

import pytest

from harness import losses, nebula, read_lines, tool
from stored_runs import HERE, STEPS, STOPPED_AT, present_archive, unpack

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundles are x86-64")


@pytest.fixture(params=sorted(HERE.glob("bundle-*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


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


@pytest.mark.parametrize("state", ["as stored", "under another plan", "killed in a move"])
def test_a_training_folder_resumes(state, stored):
    if state == "under another plan":
        for file in [*stored.glob("trained/**/run.json"), *stored.glob("trained/**/state.json")]:
            file.write_text(json.dumps(json.loads(file.read_text()) | {"plan_hash": "0" * 64}))
    if state == "killed in a move":
        (stored / "trained/clouds").rename(stored / "trained/.replaced")
    result = nebula("train", "two.toml", "--out=trained", cwd=stored)
    assert f"Resuming after step {STOPPED_AT}" in result.stderr
    assert_finished_as_expected(stored, "trained")
    assert json.loads((stored / "trained/summary.json").read_text())["steps"] == STEPS


@pytest.mark.parametrize("archive", sorted(HERE.glob("text-*.tar.xz")), ids=lambda path: path.name)
@pytest.mark.parametrize("job", ["decoder", pytest.param("tagger", marks=pytest.mark.soak)])
def test_a_text_run_goes_on_with_its_own_rows_and_model(job, archive, tmp_path):
    unpack(archive, tmp_path)
    # The second start reads the record that the first has rewritten.
    for done, steps in ((STOPPED_AT, STEPS - 1), (STEPS - 1, STEPS)):
        command = ["train", f"{job}.toml", f"--out={job}", f"--set=train.steps={steps}"]
        assert f"Resuming after step {done}" in nebula(*command, cwd=tmp_path).stderr
    whole = [step["loss"] for step in read_lines(tmp_path / f"{job}.whole.metrics.jsonl")]
    assert losses(tmp_path / job) == pytest.approx(whole, abs=1e-4)
    found, expected = (tmp_path / f"{job}{name}summary.json" for name in ("/", ".whole."))
    scores = json.loads(expected.read_text())["eval"]
    assert json.loads(found.read_text())["eval"] == pytest.approx(scores, rel=1e-3)
