"""Makes the archive of a release's half-finished runs of Hugging Face models on text.

A later release may prepare the same text, or export the same model, otherwise.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from stored_runs import HERE, ROOT, STEPS, STOPPED_AT, anonymous

_TRAIN = f"""
[train]
steps = {STEPS}
batch_size = 4
learning_rate = 0.01
lr_schedule = "constant"
dropout = false

[[cloud]]
name = "home"
threads = 1
speed = 1
"""
JOBS = {
    "decoder": """\
model = { source = "gpt2", task = "causal-lm", lora = { rank = 2 } }
data = { train = "lines.txt", eval_fraction = 0.25, max_length = 16 }
""",
    "tagger": """\
model = { source = "bert", task = "token-classification" }
data = { train = "tags.jsonl", eval_fraction = 0.25 }
""",
}
NEBULA = Path(os.environ.get("NEBULA_BIN_DIR", ROOT / "build/bin"), "nebula")


def write_sources(folder):
    sys.path += [str(ROOT / "test/e2e"), str(ROOT / "frontends/python")]
    import torch
    import transformers

    import text_tasks

    torch.manual_seed(0)
    for family, kind in (("gpt2", "AutoModelForCausalLM"), ("bert", "AutoModel")):
        source = text_tasks.write_description(family, folder / family)
        config = transformers.AutoConfig.from_pretrained(source)
        getattr(transformers, kind).from_config(config).save_pretrained(source)
    draw = random.Random(0)
    rows = [draw.choices(text_tasks.WORDS, k=6) for _ in range(40)]
    (folder / "lines.txt").write_text("".join(" ".join(row) + "\n" for row in rows))
    tagged = ({"tokens": r, "tags": ["B-LOC" if w == "paris" else "O" for w in r]} for r in rows)
    (folder / "tags.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tagged))


def write_runs(folder):
    for name, job in JOBS.items():
        (folder / f"{name}.toml").write_text(job + _TRAIN)
        command = [NEBULA, "train", f"{name}.toml", f"--out={name}"]
        subprocess.run(command, cwd=folder, check=True)
        for file in ("metrics.jsonl", "summary.json"):
            shutil.copy(folder / name / file, folder / f"{name}.whole.{file}")
        shutil.rmtree(folder / name)
        subprocess.run([*command, f"--set=train.steps={STOPPED_AT}"], cwd=folder, check=True)
        for spare in ("logs", "bundles/home/program"):
            shutil.rmtree(folder / name / spare)
        for pattern in ("events.out.*", "timeline.json", "stages.mlir", "bundle.pb"):
            for spare in (folder / name).rglob(pattern):
                spare.unlink()


if __name__ == "__main__":
    release = subprocess.check_output([NEBULA, "--version"], text=True).split()[-1]
    with tempfile.TemporaryDirectory(prefix="nebula-") as scratch:
        write_sources(Path(scratch))
        write_runs(Path(scratch))
        with tarfile.open(HERE / f"text-{release}.tar.xz", "x:xz") as archive:
            archive.add(scratch, ".", filter=anonymous)
