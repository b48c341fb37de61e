"""Show how a run of `nebula run` is going.

It gives the step, the loss, the time left, each cloud's state, what limits the run, and how old the
checkpoint at home is. If no `nebula run` is looking after the run, it asks the machines itself.

example:
  nebula status runs/real
"""

import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --out folder of `nebula run`")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(arguments: argparse.Namespace) -> None:
    from nebula.remote import status
    from nebula.training.folder import TrainingFolder

    found = status.find(TrainingFolder(arguments.folder))
    print(json.dumps(found, indent=2) if arguments.json else status.describe(found))
