"""Trains a job in Nebula and in plain PyTorch, and scores both models with transformers.

Finished runs under --out are reused, so several variants can share one PyTorch run:

  tools/dev bench quality examples/sst2/job.toml --out runs/quality
  tools/dev bench quality examples/sst2/job.toml --out runs/quality --name svd \\
      --set 'link.0.forward=fp16(svd(0.6))'
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import pytorch_training
from nebula import cache, commands
from nebula.job import Job
from nebula.tasks.trained import evaluate


def pytorch_scores(job: Job, out: Path) -> dict[str, Any]:
    # Clouds and links mean nothing to PyTorch; any other change needs a run of its own.
    key = cache.digest([job.settings[table] for table in ("model", "data", "train")])
    folder = out / f"pytorch-{key[:8]}"
    scores = folder / "scores.json"
    if not scores.exists():
        pytorch_training.train(job, folder)
        scores.write_text(json.dumps(evaluate(job, folder)))
    return json.loads(scores.read_text())


def show(label: str, scores: dict[str, Any]) -> None:
    figures = (f"{name} {value:.4f}" for name, value in sorted(scores.items()) if name != "step")
    print(f"{label:32}", *figures, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands.add_job_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, help="folder for the runs")
    parser.add_argument("--name", default="nebula", help="names this variant's run")
    arguments = parser.parse_args()
    job = commands.load_job(arguments)

    show("PyTorch", pytorch_scores(job, arguments.out))
    run = arguments.out / arguments.name
    subprocess.run(["nebula", "train", *job.arguments(), "--out", run], check=True)
    summary = json.loads((run / "summary.json").read_text())
    show("Nebula, scored by transformers", evaluate(job, run))
    show("Nebula, as it reported", summary["eval"])
    print(
        f"A step took {summary['seconds_per_step']:.3f} s "
        f"and sent {summary['wire_bytes_per_step']:,.0f} bytes."
    )


if __name__ == "__main__":
    main()
