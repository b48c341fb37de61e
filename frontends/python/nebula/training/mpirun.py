"""How the ranks of a cloud are started on one machine."""

import re
import shutil
import subprocess
from collections.abc import Callable

from nebula.errors import NebulaError
from nebula.job import Cloud

# All ranks are on one machine, so they talk through shared memory.
_SHARED_MEMORY = {"pml": "ob1", "btl": "self,vader"}
# Keeps the launcher's own traffic on loopback. Open MPI 5 refuses to start with it.
_LOOPBACK = {"oob_tcp_if_include": "lo"}

# Gives a program's path and what its --version says, if it is on PATH.
Lookup = Callable[[str], tuple[str, str] | None]


def _look_up_here(name: str) -> tuple[str, str] | None:
    if not (path := shutil.which(name)):
        return None
    answer = subprocess.run(
        [path, "--version"], capture_output=True, text=True, errors="replace", check=False
    )
    return path, (answer.stdout + answer.stderr).strip()


def command(cloud: Cloud, look_up: Lookup = _look_up_here) -> list[str]:
    """What comes before the command of one rank."""
    mpirun, major_version = _find_open_mpi(cloud, look_up)
    # Other clouds share the cores, so none is given to a rank.
    words = [mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    for name, value in (_SHARED_MEMORY | (_LOOPBACK if major_version < 5 else {})).items():
        words += ["--mca", name, value]
    return [*words, "--host", f"localhost:{cloud.ranks}", "-n", str(cloud.ranks)]


def _find_open_mpi(cloud: Cloud, look_up: Lookup) -> tuple[str, int]:
    """Where another MPI is the default, Debian keeps Open MPI's launcher under a longer name."""
    problem = "there is no mpirun on PATH"
    for path, text in filter(None, map(look_up, ("mpirun", "mpirun.openmpi"))):
        if version := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", text):
            return path, int(version[1])
        if "HYDRA" in text:
            problem = f"{path} is MPICH's, which Nebula does not support"
        else:
            problem = f'{path} --version says "{"".join(text.splitlines()[:1])}"'
    raise NebulaError(
        f'cloud "{cloud.name}" has {cloud.ranks} ranks, which need Open MPI, but {problem}; '
        "install Open MPI (openmpi-bin), or put its mpirun first on PATH"
    )
