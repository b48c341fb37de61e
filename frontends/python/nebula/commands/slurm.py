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
from nebula.errors import InputError, Status
from nebula.job import Cloud, Job

_SCRIPT = """\
#!/bin/bash
# Runs cloud "{name}" of a Nebula job. Arguments go to neb-run.
{directives}

# Slurm ends a job's ranks once this shell has ended, so it must outlast their save.
trap : TERM USR1

# srun does not take the cores of a task over from sbatch in every release.
export SRUN_CPUS_PER_TASK=${{SLURM_CPUS_PER_TASK:-1}}

{command} "$@"
status=$?

# The run has stopped and saved. A job that no longer runs was cancelled, or is queued already.
if [ $status = {stopped} ]; then
  case $(squeue -h -j "$SLURM_JOB_ID" -o %T) in
    RUNNING | SIGNALING) scontrol requeue "$SLURM_JOB_ID" ;;
  esac
fi
exit $status
"""

# Ranks end together, so one that ends alone has died. Killing the rest at once would also hit
# those that are still leaving after a save, and srun would report that in place of the save.
_MPI_OPTIONS = ["--mpi=pmix", "--kill-on-bad-exit=0", "--wait=10"]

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
        default=120,
        metavar="SECONDS",
        help="save this long before the time limit; allow two steps and a save (default: 120)",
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
    script = _script(cloud, neb_run, arguments.notice)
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


def _script(cloud: Cloud, neb_run: list[str], notice: int) -> str:
    cores = [f"--cpus-per-task={cloud.threads}"] if cloud.threads else []
    options = [f"--job-name=nebula-{cloud.name}", f"--ntasks={cloud.ranks}", *cores]
    if cloud.has_own_memory:
        options += ["--gpus-per-task=1", "--gpu-bind=none"]
    options += [f"--signal=USR1@{notice}", "--requeue", "--open-mode=append"]
    mpi = _MPI_OPTIONS if cloud.ranks > 1 else []
    return _SCRIPT.format(
        name=cloud.name,
        directives="\n".join(f"#SBATCH {option}" for option in options),
        command=shlex.join(["srun", *mpi, *neb_run]),
        stopped=int(Status.STOPPED),
    )
