"""Write the Slurm batch script that runs one cloud's bundle.

The job saves and is queued again when its time runs out or it is pre-empted. Give sbatch your
site's options before the script's name, and neb-run's after it.

example:
  nebula compile job.toml --out bundles
  nebula slurm job.toml --cloud rented --out rented.sh
  sbatch --partition gpu --time 4:00:00 rented.sh --peer home=home.example.org:7400
"""

import argparse
import shlex
from pathlib import Path

from nebula import commands, console, tools
from nebula.errors import InputError
from nebula.job import Cloud, Job
from nebula.training import batch_script

# The most that sbatch takes.
_LONGEST_NOTICE = 65535


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    parser.add_argument("--cloud", metavar="NAME", help="needed if the job has several")
    parser.add_argument("--out", type=Path, metavar="FILE", help="for the script (default: print)")
    paths = parser.add_argument_group("paths on the cluster, from where sbatch is run")
    paths.add_argument("--bundle", type=Path, metavar="DIR", help="(default: bundles/NAME)")
    paths.add_argument(
        "--run", type=Path, dest="folder", metavar="RUN", help="(default: runs/NAME)"
    )
    paths.add_argument("--neb-run", type=Path, metavar="FILE", help="(default: this machine's)")
    parser.add_argument(
        "--notice",
        type=int,
        default=batch_script.USUAL_NOTICE_SECONDS,
        metavar="SECONDS",
        help="save this long before the time limit; allow two steps and a save "
        "(default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    cloud = _choose_cloud(commands.load_job(arguments), arguments.cloud)
    if not 0 < arguments.notice <= _LONGEST_NOTICE:
        raise InputError(f"--notice must be from 1 to {_LONGEST_NOTICE} seconds")
    neb_run = [
        _as_operand(arguments.neb_run or tools.find("neb-run").absolute()),
        _as_operand(arguments.bundle or Path("bundles", cloud.name)),
        f"--out={arguments.folder or Path('runs', cloud.name)}",
    ]
    script = batch_script.write(cloud, neb_run, arguments.notice)
    if arguments.out:
        arguments.out.write_text(script)
        console.say(f"Submit it with: sbatch {shlex.quote(str(arguments.out))}")
    else:
        print(script, end="")


def _choose_cloud(job: Job, name: str | None) -> Cloud:
    matches = [cloud for cloud in job.clouds if name in (None, cloud.name)]
    if len(matches) != 1:
        names = ", ".join(cloud.name for cloud in job.clouds)
        raise InputError(f"{job.path}: name one of its clouds with --cloud: {names}")
    return matches[0]


def _as_operand(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
