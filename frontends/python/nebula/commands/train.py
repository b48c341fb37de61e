"""Prepare, compile, run and export a job on this machine.

Each cloud is a process on loopback, whatever the job's addresses say, and each link is slowed as
the job states. Ctrl-C saves and stops; the same command resumes.

example:
  nebula train job.toml --out runs/first --set train.steps=100
"""

import argparse
from pathlib import Path

from nebula import commands


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for metrics, checkpoints and model/"
    )
    commands.add_from_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from nebula.training import signals

    with signals.interrupting():
        from nebula.training import session
        from nebula.training.folder import TrainingFolder

        job = commands.load_job(arguments)
        session.train(job, TrainingFolder(arguments.out), arguments.earlier)
