"""The command that starts each cloud's worker, in that cloud's folder."""

import os
from collections import Counter
from collections.abc import Mapping

from nebula.job import Job
from nebula.remote import machines
from nebula.remote.site import Site
from nebula.remote.state import Launch, State, run_name
from nebula.remote.wiring import Ends
from nebula.training import batch_script

BUNDLE = "bundle"
# Every run on a machine shares this folder, as it does the worker.
WEIGHTS = "../../weights"

# The first rank runs where the script does, so that is where the cloud's links must lead.
_NOTES_OF_A_BATCH = """
rm -f status
trap 'echo $? >status; rm -f node' EXIT
scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p' >node
"""

_FOR_GPUS = ("NEBULA_ATTENTION", "NEBULA_NCCL_TIMEOUT")


def describe(
    job: Job, sites: Mapping[str, Site], state: State, ends: Mapping[str, Ends], generation: int
) -> list[Launch]:
    launches = []
    cards: Counter[str | None] = Counter()  # those that earlier clouds have taken, by machine
    for cloud in job.clouds:
        site, machine = sites[cloud.name], state.machines[cloud.name]
        own = ends.get(cloud.name, Ends())
        command = [machines.program(site), BUNDLE, f"--out={run_name(generation)}", "--reopen"]
        command += [f"--key={machines.KEY_FILE}", f"--fetch-to={WEIGHTS}", *own.options]
        script = None
        if machine.is_batch:
            script = batch_script.write(cloud, command, preamble=_NOTES_OF_A_BATCH)
            command = list(machines.sbatch_options(cloud))
        else:
            command = [*machines.launcher(site, cloud), *command]
            if cloud.has_own_memory:
                given = (f"{name}={os.environ[name]}" for name in _FOR_GPUS if name in os.environ)
                command = ["env", f"NEBULA_FIRST_CARD={cards[cloud.ssh]}", *given, *command]
                cards[cloud.ssh] += cloud.ranks
        away_after = cloud.away_after if cloud.ssh else None
        launches.append(
            Launch(
                site.place,
                machine.key,
                command,
                script,
                own.forwards,
                away_after,
                cloud.may_be_away,
            )
        )
    return launches
