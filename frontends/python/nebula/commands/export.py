"""Join the clouds' weights and write the trained model to DIR/model/.

A Hugging Face model comes back as a folder that `from_pretrained` loads, and an ONNX file as the
same graph with trained weights. LoRA is merged in, and also written as DIR/adapter/ for PEFT.
Of several models, DIR/model/ is the last and DIR/model/NAME/ each other.

example:
  nebula export job.toml runs/home runs/rented --out trained
"""

import argparse
from pathlib import Path

from nebula import commands, console


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="each cloud's folder from `neb-run`, or the folder from `nebula train`",
    )
    commands.add_data_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="to hold model/")
    parser.add_argument(
        "--step", type=int, metavar="N", help="a saved step (default: the newest in every RUN)"
    )


def run(arguments: argparse.Namespace) -> None:
    from nebula.inputs import Inputs
    from nebula.training import checkpoints, trained_model
    from nebula.training.folder import cloud_runs

    inputs = Inputs(commands.load_job(arguments), arguments.data)
    job, runs = inputs.job, cloud_runs(arguments.runs)
    checkpoint = checkpoints.join(runs, arguments.step, job.is_data_parallel, job.may_be_away)
    inputs.call_compiler(*(f"--check={folder}" for folder in checkpoint.folders))
    trained_model.write(inputs, checkpoint, arguments.out)
    console.say(f"The model after step {checkpoint.step} is in {arguments.out / 'model'}")
