"""How `nebula train` starts the ranks of a cloud."""

import shutil

from nebula.errors import NebulaError
from nebula.job import Cloud

# All ranks are on this machine, so they talk through shared memory and open no port to others.
_LOCAL_ONLY = {"pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo"}


def command(cloud: Cloud) -> list[str]:
    """What comes before the command of one rank."""
    mpirun = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    if not mpirun:
        raise NebulaError(
            f'cloud "{cloud.name}" has {cloud.ranks} ranks, which need mpirun; install Open MPI '
            "(openmpi-bin)"
        )
    # Other clouds share the cores, so none is given to a rank.
    words = [mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    for name, value in _LOCAL_ONLY.items():
        words += ["--mca", name, value]
    return [*words, "--host", f"localhost:{cloud.ranks}", "-n", str(cloud.ranks)]
