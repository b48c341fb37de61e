"""`nebula run` on other kinds of machine: old, behind NAT, under Slurm, with a GPU or ranks."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

import local_slurm
import namespaces
import ranks
from fresh_debian import call
from harness import losses, nebula, tool, wait_until, write_job
from remote_runs import AWKWARD, assert_same_run, states, write

pytestmark = pytest.mark.soak

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="another root or network takes root")


def entering(root):
    """For `Hosts.add`: a user without privileges, in a system with only /dev and /proc of ours."""
    for name in ("dev", "proc", "home/user"):
        (root / name).mkdir(parents=True, exist_ok=True)
    os.chown(root / "home/user", 65534, 65534)
    root.chmod(0o755)
    script = (
        f"mount --rbind /dev {root}/dev && mount --rbind /proc {root}/proc && "
        f"exec /usr/sbin/chroot --userspec=65534:65534 {root} /bin/sh -c "
        '\'cd /home/user && exec env -i PATH=/usr/bin:/bin sh -c "$0"\' "$0"'
    )
    return root, ["/usr/bin/env", "PATH=/usr/bin", "unshare", "--mount", "sh", "-c", script]


def debian_11(root):
    """It has glibc 2.31, as Ubuntu 20.04 does."""
    call("debootstrap", "--variant=minbase", "bullseye", root)
    return root


def bare_glibc(root, version):
    """Only conda-forge's copy of an enterprise Linux's C library, and BusyBox."""
    if not shutil.which("micromamba"):
        pytest.skip("an old C library takes micromamba")
    package = f"sysroot_linux-64={version}"
    call(
        "micromamba", "create", "-y", "--no-deps", "-p", root / "env", "-c", "conda-forge", package
    )
    system = root / "env/x86_64-conda-linux-gnu/sysroot"
    assert (system / f"lib64/libc-{version}.so").exists()
    (system / "bin").mkdir(exist_ok=True)
    shutil.copy(shutil.which("busybox"), system / "bin")
    for name in set(call("busybox", "--list").split()) - {"busybox"}:
        if not os.path.lexists(system / "bin" / name):
            (system / "bin" / name).symlink_to("busybox")
    return system


@needs_root
@pytest.mark.parametrize("systems", [("debian 11", "2.28"), ("2.17", "2.12")], ids=" and ".join)
def test_the_worker_needs_nothing_of_an_old_system(systems, mlp_job, hosts, tmp_path_factory):
    for name, system in zip(("office", "gpu"), systems, strict=True):
        root = tmp_path_factory.mktemp("root")
        root = debian_11(root) if system == "debian 11" else bare_glibc(root, system)
        assert not [*root.glob("usr/bin/python*"), *root.glob("usr/lib/llvm*")]
        hosts.add(name, enter=entering(root))
    job = write_job(
        mlp_job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "train.safetensors"},
        train={"steps": 40, "batch_size": 16, "learning_rate": 0.02},
        cloud=[
            {"name": "home", "ssh": "office"},
            {"name": "rented", "ssh": "gpu", "folder": AWKWARD},
        ],
        link=[{"between": ["home", "rented"]}],
    )
    out = mlp_job.with_name("out")
    hosts.run(job, out)
    assert (out / "model/model.onnx").exists()
    assert losses(out)[-1] < 0.7 * losses(out)[0]


@pytest.fixture
def network():
    with ExitStack() as stack:
        try:
            names = stack.enter_context(namespaces.around_a_meeting_point("home", "far"))
        except namespaces.Unavailable as reason:
            pytest.skip(str(reason))
        yield {host: ["ip", "netns", "exec", name] for host, name in names.items()}


def test_two_machines_behind_nat_meet_at_a_third(network, mlp_job, hosts, tmp_path):
    meeting = hosts.add("meeting", prefix=network["meeting"], address=namespaces.MEETING_POINT)
    far = hosts.add("far", prefix=network["far"], address="127.0.0.1")
    hosts.describe("meeting", f"HostName {namespaces.MEETING_POINT}")
    hosts.describe("office", "HostName 127.0.0.1", "Port 2222", "ProxyJump meeting")
    reverse = ["ssh", "-F", hosts.config, "-N", "-R", "2222:127.0.0.1:22", "meeting"]
    hosts.callback(subprocess.Popen([*network["far"], *reverse], cwd=far.home).kill)
    wait_until(lambda: ":2222 " in call(*network["meeting"], "ss", "-ltn"))
    for host in ("home", "far"):
        assert "0.0.0.0:" not in call(*network[host], "ss", "-Hltn").replace("0.0.0.0:*", "")

    # Its address is of no use from home, which is said, and does no harm.
    job = write(mlp_job, {}, {"ssh": "office", "address": "198.51.100.2:7400"}, steps=40)
    said = hosts.run(job, tmp_path / "out", prefix=network["home"])
    assert 'cloud "home" cannot reach cloud "rented" at 198.51.100.2:7400' in said
    assert "open that TCP port" in said.partition("Compiling")[0]
    assert not list(meeting.home.iterdir())
    # With an address, a rehearsal would be built for another processor than the run was.
    nebula("train", job, "--out", tmp_path / "calm", "--set=cloud.rented.address=")
    assert_same_run(tmp_path / "out", tmp_path / "calm")


def test_an_address_that_can_be_reached_is_used(network, mlp_job, hosts, tmp_path):
    address = namespaces.MEETING_POINT
    hosts.add("gpu", "AllowTcpForwarding no", prefix=network["meeting"], address=address)
    hosts.describe("gpu", f"HostName {address}")
    job = write(mlp_job, {}, {"ssh": "gpu", "address": f"{address}:7400"}, steps=40)
    said = hosts.run(job, tmp_path / "out", prefix=network["home"])
    assert f'The link from "home" to "rented", at {address}:7400, has' in said
    assert len(losses(tmp_path / "out")) == 40


@pytest.mark.skipif(not local_slurm.IS_AVAILABLE, reason="needs root, Slurm and munge")
def test_a_cloud_under_slurm_is_submitted_from_its_login_node(mlp_job, hosts, tmp_path):
    with local_slurm.cluster() as slurm:
        environment = {"PATH": "/usr/bin", "SLURM_CONF": slurm.environment["SLURM_CONF"]}
        login = hosts.add(
            "login", environment=environment, prefix=slurm.prefix, address="127.0.0.1"
        )
        hosts.describe("login", "HostName 127.0.0.1")
        rented, out = {"ssh": "login", "folder": AWKWARD}, tmp_path / "out"
        job = write(mlp_job, {}, rented, steps=10**6, lr_schedule="constant", eval_every=0)
        sparse = ["--set=train.checkpoint_every=0", "--set=train.mirror_every=0"]
        command = hosts.start(job, out, *sparse, prefix=slurm.prefix)
        command.wait_for_steps(5)
        assert "under Slurm" in command.said

        (number,) = slurm("squeue", "-h", "-o", "%i").split()
        assert slurm.field(number, "Name") == "nebula-rented"
        slurm("scancel", "--signal=USR1", number)
        command.wait_until(lambda: states(out)["rented"] == "queued")
        # Slurm would hold the job back for two minutes.
        slurm("scontrol", "update", f"JobId={number}", "StartTime=now+3")
        command.wait_for_steps(5)
        nebula("stop", out)
        command.finish(75)
        assert not slurm("squeue", "-h")

        steps = f"--set=train.steps={len(losses(out)) + 20}"
        refused = '--set=cloud.rented.slurm=["--partition=none"]'
        said = hosts.run(job, out, *sparse, steps, refused, prefix=slurm.prefix, status=2)
        assert "invalid partition" in said.lower()
        urgent = '--set=cloud.rented.slurm=["--partition=urgent", "--comment=$(touch x)"]'
        hosts.run(job, out, *sparse, steps, urgent, prefix=slurm.prefix)
        assert not list(login.home.rglob("x"))
    nebula("train", job, "--out", tmp_path / "calm", *sparse, steps)
    assert_same_run(out, tmp_path / "calm")


def test_a_gpu_is_found_and_used(mlp_job, hosts, tmp_path):
    double = tool("neb-run").parents[1] / "test/cuda-double"
    hosts.add("gpu", environment={"LD_LIBRARY_PATH": double})
    job = write(mlp_job, {}, {"ssh": "gpu"}, steps=5)
    hosts.run(job, tmp_path / "out")
    clouds = json.loads((tmp_path / "out/bundles/plan.json").read_text())["job"]["cloud"]
    assert (clouds[1]["device"], clouds[1]["arch"]) == ("cuda", "sm_90")
    nebula("train", job, "--out", tmp_path / "calm")
    assert losses(tmp_path / "out") == pytest.approx(losses(tmp_path / "calm"), abs=1e-4)


@ranks.needs_mpi
def test_a_clouds_ranks_are_started_by_mpirun(mlp_job, hosts, tmp_path):
    hosts.add("gpu", environment={"PATH": os.environ["PATH"]})
    job = write(mlp_job, {}, {"ssh": "gpu", "replicas": 2}, steps=20, micro_batches=2)
    hosts.run(job, tmp_path / "out")
    assert len(json.loads((tmp_path / "out/summary.json").read_text())["ranks"]["rented"]) == 2
    nebula("train", job, "--out", tmp_path / "calm")
    assert_same_run(tmp_path / "out", tmp_path / "calm")
