"""The launcher's command suits the MPI that is installed."""

import pytest

from nebula.errors import NebulaError
from nebula.job import Cloud
from nebula.training import mpirun

CLOUD = Cloud("home", replicas=2)
MPICH = "HYDRA build details:\n    Version: 5.0.2"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(name, version):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{version}'\n")
        (tmp_path / name).chmod(0o755)

    return write


@pytest.mark.parametrize(("version", "takes_loopback"), [("4.1.4", True), ("5.0.11", False)])
def test_only_open_mpi_4_is_kept_to_loopback(install, version, takes_loopback):
    install("mpirun", f"mpirun (Open MPI) {version}")
    assert ("oob_tcp_if_include" in mpirun.command(CLOUD)) == takes_loopback


def test_mpich_is_named_unless_open_mpi_is_beside_it(install):
    with pytest.raises(NebulaError, match="no mpirun on PATH"):
        mpirun.command(CLOUD)
    install("mpirun", MPICH)
    with pytest.raises(NebulaError, match=r"need Open MPI, but .* is MPICH's"):
        mpirun.command(CLOUD)
    install("mpirun.openmpi", "mpirun.openmpi (OpenRTE) 4.1.4")
    assert mpirun.command(CLOUD)[0].endswith("mpirun.openmpi")
