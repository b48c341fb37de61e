"""One module per subcommand.

A module's docstring is its help, and ends with examples. It has `configure(parser)` and
`run(arguments)`. It imports heavy libraries only inside functions, so that every other command
starts quickly.
"""

import argparse
from pathlib import Path

from nebula import job

NAMES = (
    "init",
    "train",
    "run",
    "status",
    "stop",
    "report",
    "plan",
    "probe",
    "prepare",
    "compile",
    "slurm",
    "export",
    "eval",
    "predict",
    "keygen",
    "doctor",
)


def add_job_arguments(parser: argparse.ArgumentParser, *, is_optional: bool = False) -> None:
    count = "?" if is_optional else None
    parser.add_argument("job", type=Path, nargs=count, metavar="JOB", help="the job file")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a key of the job, such as train.steps=10 (repeatable)",
    )


class _DataAction(argparse.Action):
    def __call__(
        self, parser: object, arguments: argparse.Namespace, value: object, flag: object = None
    ) -> None:
        name, is_named, folder = str(value).partition("=")
        if is_named and "/" not in name and not Path(str(value)).exists():
            arguments.overrides = [*arguments.overrides, job.prepared_override(name, Path(folder))]
        else:
            arguments.data = Path(str(value))


def add_fetch_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fetch-weights",
        action="store_true",
        help="leave a Hugging Face model's weights out of the bundles, for each cloud to fetch",
    )


def add_from_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from",
        type=Path,
        nargs="+",
        default=[],
        dest="earlier",
        metavar="RUN",
        help="carry on from the checkpoint in these run folders, on this job's clouds",
    )


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        action=_DataAction,
        metavar="[NAME=]DATA",
        help="a folder from `nebula prepare`, or one with only its manifest.json; "
        "with NAME, for that [[data]] (repeatable)",
    )


def load_job(arguments: argparse.Namespace) -> job.Job:
    return job.load(arguments.job, arguments.overrides)
