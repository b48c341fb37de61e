"""Runs the job files and commands of the README and the guides, on a tiny model and on loopback."""

import json
import os
import random
import re
import socket
import subprocess
from pathlib import Path

import pytest

import text_tasks
from harness import TIMEOUT_SECONDS, losses
from nebula.tasks import TASKS

ROOT = Path(__file__).parents[2]
MODEL, HOST = "sentence-transformers/all-MiniLM-L6-v2", "gpu.example.org"
STEPS = 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = text_tasks.write_description("bert", tmp_path_factory.mktemp("bert"))
    return text_tasks.write_model(folder, TASKS["classification"])


def set_up(page, model, folder):
    """Writes the page's job and its data, and returns its shell blocks."""
    text = (ROOT / page).read_text().replace(MODEL, str(model)).replace(f"me@{HOST}", "gpu")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        text = text.replace(f"{HOST}:7400", f"127.0.0.1:{spare.getsockname()[1]}")
    job = re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1]
    job = re.sub(r"steps = \d+", f"steps = {STEPS}", job).replace("[data]", "[data]\nbuckets = 1")
    (folder / "job.toml").write_text(job)
    draw = random.Random(0)
    for name in ("train", "dev"):
        rows = [f"{' '.join(draw.sample(text_tasks.WORDS, 5))}\t{row % 2}" for row in range(64)]
        (folder / f"{name}.tsv").write_text("\n".join(["sentence\tlabel", *rows, ""]))
    # The other machine is this folder.
    text = text.replace("rsync -a ", "cp -aT ").replace(f"{HOST}:", "")
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    assert HOST not in "".join([job, *blocks])
    return blocks


def start(script, folder):
    path = os.pathsep.join([os.environ["NEBULA_BIN_DIR"], os.environ["PATH"]])
    return subprocess.Popen(["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path})


def run_together(scripts, folder):
    processes = [start(script, folder) for script in scripts]
    try:
        assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0] * len(scripts)
    finally:
        for process in processes:
            process.kill()


def test_the_guide_to_two_clusters(model, tmp_path):
    rehearse, send, rented, home, export = set_up("docs/guides/two-clusters.md", model, tmp_path)
    for scripts in ([rehearse], [send], [rented, home], [export]):
        run_together(scripts, tmp_path)
    assert len(losses(tmp_path / "runs/home")) == STEPS
    assert (tmp_path / "trained/model/model.safetensors").exists()
    assert "Predicted against measured" in (tmp_path / "report.html").read_text()


def on_our_machines(command, hosts):
    return command.replace("nebula run ", f"nebula run --ssh-config {hosts.config} ")


@pytest.mark.soak
def test_the_guide_to_real_machines(model, hosts, tmp_path):
    hosts.add("gpu")
    run, watch, *_ = set_up("docs/guides/real-machines.md", model, tmp_path)
    for script in (on_our_machines(run, hosts), watch):
        run_together([script], tmp_path)
    assert len(losses(tmp_path / "runs/real")) == STEPS
    assert "accuracy" in json.loads((tmp_path / "runs/real/summary.json").read_text())["eval"]


@pytest.mark.soak
def test_the_readme(model, hosts, tmp_path):
    blocks = [block for block in set_up("README.md", model, tmp_path) if block.startswith("nebula")]
    assert len(blocks) == 3
    real, first, two_clouds = blocks
    hosts.add("gpu")
    run_together([on_our_machines(real, hosts)], tmp_path)
    assert (tmp_path / "runs/real/model/model.safetensors").exists()
    run_together([two_clouds], tmp_path)
    assert len(losses(tmp_path / "runs/two")) == STEPS
    (tmp_path / "job.toml").unlink()
    run_together([first], tmp_path)
    assert "accuracy" in json.loads((tmp_path / "runs/first/summary.json").read_text())["eval"]
