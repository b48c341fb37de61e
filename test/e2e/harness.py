"""Writes jobs, runs the built commands as a user would, and reads what they leave."""

import json
import os
import subprocess
import time
from itertools import combinations
from pathlib import Path

from safetensors.numpy import load_file

# Only a hang comes near this.
TIMEOUT_SECONDS = 600


def tool(name):
    return Path(os.environ["NEBULA_BIN_DIR"], name)


def nebula(*arguments, status=0, timeout=TIMEOUT_SECONDS, **options):
    command = [tool("nebula"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def settings(values):
    """Turns {"train.steps": 3} into command-line arguments."""
    return [f"--set={key}={value}" for key, value in values.items()]


def write_job(file, **tables):
    """Each keyword is a table of the job, or a list of tables. Data trusts every cloud unless it
    says otherwise."""
    clouds = [cloud["name"] for cloud in tables.get("cloud", ())]

    def value(item):
        if isinstance(item, dict):
            return "{ " + ", ".join(f"{key} = {value(item[key])}" for key in item) + " }"
        return json.dumps(item, default=str)

    lines = []
    for name, content in tables.items():
        for table in content if isinstance(content, list) else [content]:
            lines.append(f"[[{name}]]" if isinstance(content, list) else f"[{name}]")
            if name == "data" and len(clouds) > 1:
                table = {**table, "trust": table.get("trust", clouds)}
            lines += [f"{key} = {value(item)}" for key, item in table.items()]
    file.write_text("\n".join(lines) + "\n")
    return file


def topology(count, **link):
    """The tables for `count` clouds, all linked, with no compression unless `link` says so."""
    names = ["home", "rented", "far"][:count]
    link = {"forward": "none", "backward": "none", **link}
    return {
        "cloud": [{"name": name, "threads": 1} for name in names],
        "link": [{"between": pair, **link} for pair in combinations(names, 2)],
    }


def read_lines(file):
    """The complete lines of a JSON Lines file, which may be growing or not yet there."""
    text = file.read_text() if file.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def losses(out):
    return [step["loss"] for step in read_lines(out / "metrics.jsonl")]


def checkpoint(out, step, kind):
    """The tensors of all clouds; `kind` is "weights" or "optimizer"."""
    files = out.glob(f"clouds/*/checkpoints/step-{step}/{kind}.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
