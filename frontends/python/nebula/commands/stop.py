"""Save a run of `nebula run`, bring its state home, and stop every cloud.

The machines can then be released. `nebula run` resumes, on them or on others.

example:
  nebula stop runs/real
"""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --out folder of `nebula run`")


def run(arguments: argparse.Namespace) -> None:
    from nebula.remote import session
    from nebula.training.folder import TrainingFolder

    session.stop(TrainingFolder(arguments.folder))
