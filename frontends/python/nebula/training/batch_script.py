"""The Slurm batch script that runs one cloud, and queues it again after a stop."""

import shlex
from collections.abc import Sequence

from nebula.errors import Status
from nebula.job import Cloud

USUAL_NOTICE_SECONDS = 120

_SCRIPT = """\
#!/bin/bash
# Runs cloud "{name}" of a Nebula job. Arguments go to neb-run.
{directives}
{preamble}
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


def write(
    cloud: Cloud, neb_run: Sequence[str], notice: int = USUAL_NOTICE_SECONDS, preamble: str = ""
) -> str:
    cores = [f"--cpus-per-task={cloud.threads}"] if cloud.threads else []
    options = [f"--job-name=nebula-{cloud.name}", f"--ntasks={cloud.ranks}", *cores]
    if cloud.has_own_memory:
        options += ["--gpus-per-task=1", "--gpu-bind=none"]
    options += [f"--signal=USR1@{notice}", "--requeue", "--open-mode=append"]
    mpi = _MPI_OPTIONS if cloud.ranks > 1 else []
    return _SCRIPT.format(
        name=cloud.name,
        directives="\n".join(f"#SBATCH {option}" for option in options),
        preamble=preamble,
        command=shlex.join(["srun", *mpi, *neb_run]),
        stopped=int(Status.STOPPED),
    )
