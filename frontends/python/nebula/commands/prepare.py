"""Turn a job's data files into tensors, where the data lives.

DATA/manifest.json then holds counts, lengths, class names and hashes but no text. It is all that
`nebula compile --data` needs, so the tensors can stay in their owner's cloud. A cloud that owns
several data sets gets DATA/NAME/ for each.
"""

import argparse
from pathlib import Path

from nebula import commands, console
from nebula.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DATA", help="a new folder")
    parser.add_argument("--cloud", metavar="NAME", help="prepare the data that this cloud owns")


def run(arguments: argparse.Namespace) -> None:
    from nebula.data.tokenizer import hide_pytorch
    from nebula.tasks.preparation import prepare

    job = commands.load_job(arguments)
    clouds = dict.fromkeys(part.data.cloud for part in job.by_data_set())
    owners = " and ".join(f'"{cloud}"' for cloud in clouds)
    chosen = [part for part in job.by_data_set() if arguments.cloud in (None, part.data.cloud)]
    if not chosen:
        subject = "owners are" if len(clouds) > 1 else "owner is"
        raise InputError(
            f'{job.path}: cloud "{arguments.cloud}" owns no data; the {subject} {owners}'
        )
    if len(clouds) > 1 and not arguments.cloud:
        raise InputError(f"{job.path}: {owners} each own a data set; name one with --cloud")
    hide_pytorch()
    for part in chosen:
        out = arguments.out / (part.data.name or "") if len(chosen) > 1 else arguments.out
        prepare(part, out)
        console.say(f"Prepared {out}")
