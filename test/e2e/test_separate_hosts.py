"""`nebula compile`, a `neb-run` in each of two network namespaces, and `nebula export`."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import transformers

from harness import TIMEOUT_SECONDS, losses, nebula, settings, tool
from namespaces import ADDRESSES, Unavailable, two_hosts

SST2_JOB = Path(__file__).parents[2] / "examples/sst2/job.toml"
LISTENING = settings({"cloud.rented.address": f"{ADDRESSES['rented']}:7400"})


@pytest.fixture
def hosts():
    try:
        with two_hosts() as names:
            yield names
    except Unavailable as reason:
        pytest.skip(str(reason))


def run_apart(hosts, job, options, folder, manifest_only, timeout=TIMEOUT_SECONDS):
    """Leaves each cloud's run in `folder`/<cloud> and the model in `folder`/model."""
    bundles, compiling, at_home = folder / "bundles", [*options, *LISTENING], []
    if manifest_only:
        nebula("prepare", job, *options, "--out", folder / "data")
        (folder / "manifest").mkdir()
        shutil.copy(folder / "data/manifest.json", folder / "manifest")
        absent = "absent.tsv" if job == SST2_JOB else "absent.safetensors"
        elsewhere = settings({"data.train": absent, "data.eval": absent})
        compiling += ["--data", folder / "manifest", *elsewhere]
        at_home = ["--data", folder / "data"]
    nebula("compile", job, *compiling, "--out", bundles)
    assert (bundles / "home/data").exists() != manifest_only
    assert not (bundles / "rented/data").exists()

    with ExitStack() as cleanup:
        processes = []
        # The cloud that dials starts first, and must wait for the other.
        for cloud, extra in (("home", at_home), ("rented", [])):
            command = [tool("neb-run"), bundles / cloud, "--out", folder / cloud, *extra]
            processes.append(subprocess.Popen(["ip", "netns", "exec", hosts[cloud], *command]))
            cleanup.enter_context(processes[-1])
            cleanup.callback(processes[-1].kill)
        assert [process.wait(timeout) for process in processes] == [0, 0]
    nebula("export", job, folder / "home", folder / "rented", *compiling, "--out", folder)


@pytest.mark.parametrize("manifest_only", [False, True], ids=["local data", "manifest only"])
def test_equals_the_run_on_one_machine(hosts, mlp_job, tmp_path, manifest_only):
    apart, together = tmp_path / "apart", tmp_path / "together"
    apart.mkdir()
    run_apart(hosts, mlp_job, [], apart, manifest_only)
    nebula("train", mlp_job, *LISTENING, "--out", together)

    assert losses(apart / "home") == losses(together)
    assert losses(apart / "rented") == [None] * 40
    model = "model/model.onnx"
    assert (apart / model).read_bytes() == (together / model).read_bytes()


@pytest.mark.soak
def test_sst2(hosts, data_dir, tmp_path):
    files = {"data.train": data_dir / "sst2/train.tsv", "data.eval": data_dir / "sst2/dev.tsv"}
    run_apart(hosts, SST2_JOB, settings(files), tmp_path, manifest_only=True, timeout=3600)

    rows = [line.split("\t") for line in files["data.eval"].read_text().splitlines()[1:]]
    classify = transformers.pipeline("text-classification", str(tmp_path / "model"))
    answers = classify([text for text, _ in rows], truncation=True, max_length=64)
    right = [answer["label"] == label for answer, (_, label) in zip(answers, rows, strict=True)]
    accuracy = sum(right) / len(rows)
    print(f"accuracy by transformers: {accuracy:.4f}")
    reported = json.loads((tmp_path / "home/summary.json").read_text())["eval"]["accuracy"]
    assert accuracy == pytest.approx(reported, abs=1.5 / len(rows))
    assert accuracy > 0.85
