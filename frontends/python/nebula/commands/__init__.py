"""One module per subcommand.

A module's docstring is its help; it has `configure(parser)` and `run(arguments)`. It imports
heavy libraries only inside functions, so that every other command starts quickly.
"""

import argparse
from pathlib import Path

from nebula import job

NAMES = ("train", "plan", "probe", "prepare", "compile", "export", "eval", "predict", "keygen")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", type=Path, metavar="JOB", help="the job file")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a key of the job, such as train.steps=10 (repeatable)",
    )


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DATA",
        help="a folder from `nebula prepare`, or one with only its manifest.json",
    )


def load_job(arguments: argparse.Namespace) -> job.Job:
    return job.load(arguments.job, arguments.overrides)
