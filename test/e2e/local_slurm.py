"""A Slurm cluster of one node, with daemons and files of its own."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import TIMEOUT_SECONDS, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")
IS_AVAILABLE = os.geteuid() == 0 and all(map(shutil.which, PROGRAMS))
ON_THE_NODE = ("RUNNING", "SIGNALING", "COMPLETING")

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=ordinary Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, folder, namespace):
        self.prefix = ["nsenter", f"--net=/proc/{namespace}/ns/net"]
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, **options):
        return subprocess.check_output(
            [*self.prefix, *command],
            env=self.environment,
            text=True,
            timeout=TIMEOUT_SECONDS,
            **options,
        ).strip()

    def field(self, job, name):
        return self("squeue", "-h", "--states=all", "-j", job, f"--Format={name}")

    def has_ended(self, job):
        return self.field(job, "State") not in ("PENDING", *ON_THE_NODE)

    def process_of(self, job, task):
        """The process id of a task of the job's first `srun`."""
        rows = [line.split() for line in self("scontrol", "listpids", f"{job}.0").splitlines()]
        return next(int(row[0]) for row in rows if row[-1] == str(task))


@contextmanager
def _daemon(command, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def cluster():
    """Slurm listens on every interface, so it gets a network namespace that has only loopback."""
    with ExitStack() as stack:
        # pytest's folders would make the names of the sockets too long.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        for name in ("state", "spool"):
            (folder / name).mkdir()

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        munged = ["munged", "-F", *(f"--{key}={folder}/munge.{end}" for key, end in files.items())]
        munge = stack.enter_context(_daemon(["unshare", "--net", *munged]))
        wait_until(lambda: munge.poll() is not None or (folder / "munge.socket").exists())
        slurm = Slurm(folder, munge.pid)
        slurm("ip", "link", "set", "lo", "up")
        # Slurm resolves no address on a host that has none but 127.0.0.1.
        slurm("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        for name in ("slurmctld", "slurmd"):
            stack.enter_context(_daemon([*slurm.prefix, name, "-D"], env=slurm.environment))
        wait_until(lambda: slurm("sinfo", "-h", "-p", "ordinary", "-o", "%T") == "idle")
        try:
            yield slurm
        finally:
            slurm("scancel", "--user=root")
            wait_until(lambda: not slurm("squeue", "-h"))
