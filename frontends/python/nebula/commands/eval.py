"""Score a trained model on a job's evaluation data.

The model runs in transformers or ONNX Runtime, as it would in use. To score it on other data,
add --set data.eval=FILE.
"""

import argparse
import json
from pathlib import Path

from nebula import commands


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL",
        help="the folder that `nebula train` wrote, a Hugging Face model or an .onnx file",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as one JSON object")


def run(arguments: argparse.Namespace) -> None:
    job = commands.load_job(arguments)
    if job.models:
        from nebula.tasks import trained_parts

        scores = trained_parts.evaluate(job, arguments.model)
    else:
        from nebula.tasks import trained

        scores = trained.evaluate(job.by_data_set()[0], arguments.model)
    if arguments.json:
        print(json.dumps(scores))
        return
    for name, value in scores.items():
        print(f"{name:<12} {value:.4f}")
