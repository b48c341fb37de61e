"""Join the clouds' weights and write the trained model to DIR/model/.

A Hugging Face model comes back as a folder that `from_pretrained` loads, and an ONNX file as the
same graph with trained weights. LoRA is merged in, and also written as DIR/adapter/ for PEFT.
The data is not needed, and your own files in those folders stay.
Of several models, DIR/model/ is the last and DIR/model/NAME/ each other.

example:
  nebula export job.toml runs/home runs/rented --out trained
"""

import argparse
from pathlib import Path

from nebula import commands, console
from nebula.errors import InputError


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
        "--step",
        type=int,
        metavar="N",
        help="a saved step (default: the newest in every RUN, or with train.keep_best the best)",
    )

    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--adapter-only", action="store_true", help="write only adapter/; it needs no base weights"
    )
    form.add_argument(
        "--float32", action="store_true", help="do not round the weights to the source's type"
    )


def run(arguments: argparse.Namespace) -> None:
    from nebula import export
    from nebula.training.folder import cloud_runs

    job, runs = commands.load_job(arguments), cloud_runs(arguments.runs)
    if absent := [run for run in runs if not run.is_dir()]:
        raise InputError(f"{absent[0]}: there is no such folder; give the --out folder of a run")
    step = export.write(
        job,
        runs,
        arguments.out,
        step=arguments.step,
        best=arguments.step is None,
        data=arguments.data,
        adapter_only=arguments.adapter_only,
        in_float32=arguments.float32,
    )
    name = "adapter" if arguments.adapter_only else "model"
    console.say(f"The {name} after step {step} is in {arguments.out / name}")
