"""Train a job on its real clouds, from this machine, over SSH.

A cloud with `ssh` is that machine, and one without is this one. Each gets the worker, is measured,
and is sent its part. The workers run detached, what dies is restarted, and the model comes home.

The same command attaches to the run or resumes it. After a change to the job's machines or
settings, it saves, plans again and goes on. Ctrl-C saves, brings the state home and stops.

examples:
  nebula run job.toml --out runs/real
  nebula run job.toml --out runs/real --set cloud.rented.ssh=me@new.example.org
"""

import argparse
import signal
from pathlib import Path

from nebula import commands
from nebula.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for metrics, checkpoints and model/"
    )
    parser.add_argument(
        "--ssh-config", type=Path, metavar="FILE", help="in place of ~/.ssh/config, as for ssh -F"
    )
    commands.add_from_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from nebula.training import signals

    # A terminal that closes takes only the display with it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with signals.interrupting():
        from nebula.remote import session
        from nebula.training.folder import TrainingFolder

        config: Path | None = arguments.ssh_config
        if config and not config.is_file():
            raise InputError(f"--ssh-config {config}: there is no such file")
        job, folder = commands.load_job(arguments), TrainingFolder(arguments.out)
        session.run(job, folder, config and config.absolute(), arguments.earlier)
