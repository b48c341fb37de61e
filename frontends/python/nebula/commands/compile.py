"""Write a stage bundle for each cloud, for `neb-run` to run there.

DIR/<cloud>/ holds nothing of the other clouds'. Local data files are prepared and put in their
owner's bundle; with --data, a folder that holds only the manifest will do.

example:
  nebula compile job.toml --data manifest-from-home/ --out bundles
"""

import argparse
from pathlib import Path

from nebula import commands, console


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    commands.add_data_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the bundles")
    parser.add_argument("--cloud", metavar="NAME", help="write only this cloud's bundle")


def run(arguments: argparse.Namespace) -> None:
    from nebula.inputs import Inputs

    job = commands.load_job(arguments)
    names = [arguments.cloud] if arguments.cloud else [cloud.name for cloud in job.clouds]
    selection = [f"--cloud={arguments.cloud}"] if arguments.cloud else []
    Inputs(job, arguments.data).compile(f"--out={arguments.out}", *selection)
    console.say("Run each bundle in its cloud:")
    for name in names:
        console.say(f"  neb-run {arguments.out / name} --out runs/{name}")
