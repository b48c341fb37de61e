"""Write a stage bundle for each cloud, for `neb-run` to run there.

DIR/<cloud>/ holds nothing of the other clouds'. Local data files are prepared and put in their
owner's bundle; with --data, a folder that holds only the manifest will do. With --fetch-weights,
each cloud downloads its share of a pretrained model from the hub.

example:
  nebula compile job.toml --data manifest-from-home/ --out bundles
"""

import argparse
import shlex
from pathlib import Path

from nebula import commands, console


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    commands.add_data_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the bundles")
    parser.add_argument("--cloud", metavar="NAME", help="write only this cloud's bundle")
    commands.add_fetch_argument(parser)
    commands.add_from_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from nebula.inputs import Inputs
    from nebula.training.folder import cloud_runs

    job = commands.load_job(arguments)
    options = [f"--cloud={arguments.cloud}"] if arguments.cloud else []
    options += [f"--from={run}" for run in cloud_runs(arguments.earlier)]
    inputs = Inputs(job, arguments.data, fetch_weights=arguments.fetch_weights)
    inputs.compile(f"--out={arguments.out}", *options)
    owners = {owner.data.cloud for owner in job.by_data_set()}
    console.say("Run each bundle in its cloud:")
    for cloud in job.clouds:
        if arguments.cloud not in (None, cloud.name):
            continue
        bundle = arguments.out / cloud.name
        command = ["neb-run", str(bundle), "--out", f"runs/{cloud.name}"]
        if cloud.name in owners and not (bundle / "data").exists():
            command += ["--data", "DATA"]
        if arguments.fetch_weights and inputs.has_unpublished_shards():
            command += ["--weights", "MODEL_FOLDER"]
        if cloud.ranks > 1:
            command = ["mpirun", "-n", str(cloud.ranks), "--bind-to", "none", *command]
        console.say(f"  {shlex.join(command)}")
