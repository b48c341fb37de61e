"""Nebula as a user installs it: from its git URL, as a wheel, and as a worker's Debian package."""

import json
import re
import shutil
import socket
from pathlib import Path

import pytest

from fresh_debian import FreshDebian, call
from harness import losses

ROOT = Path(__file__).parents[2]
# The system's own, so that nothing comes from the environment that runs the tests.
PYTHON = "/usr/bin/python3"


def assert_learned(out):
    steps = losses(out)
    assert len(steps) == 40
    assert sum(steps[-5:]) < 0.7 * sum(steps[:5])


@pytest.mark.skipif(not Path("/etc/debian_version").exists(), reason="others get only a warning")
def test_missing_libraries_are_named_with_the_command_that_installs_them(tmp_path):
    check = [f"-DCMAKE_PREFIX_PATH={tmp_path}", "-P", ROOT / "cmake/SystemPackages.cmake"]
    (tmp_path / "include").mkdir()
    (tmp_path / "include/asio.hpp").touch()
    lines = call("cmake", *check, status=1).splitlines()
    (command,) = (line.split() for line in lines if "apt-get install" in line)
    assert {"clang-22", "libmlir-22-dev", "libdnnl-dev"} <= set(command)
    assert not {"libasio-dev", "libgtest-dev"} & set(command)


@pytest.mark.soak
def test_the_git_url_installs_and_trains(mlp_job, tmp_path):
    """pip builds in a folder of its own, and has removed that before the job runs."""
    call(PYTHON, "-m", "venv", tmp_path / "venv")
    commands = tmp_path / "venv/bin"
    call(commands / "pip", "install", "--no-compile", f"git+file://{ROOT}")
    call(commands / "nebula", "train", mlp_job, "--out", "run", cwd=tmp_path)
    assert_learned(tmp_path / "run")
    assert "neb.stage" in call(
        "sh",
        "-c",
        "venv/bin/neb-translate --job job.toml | venv/bin/neb-opt --neb-pipeline",
        cwd=tmp_path,
    )
    assert " 0 failed" in call(commands / "neb-run", "--self-test", "--device", "cpu")


@pytest.mark.soak
def test_the_packages_work_in_a_fresh_debian(mlp_job, tmp_path_factory):
    debian = FreshDebian.create(tmp_path_factory.mktemp("debian"))
    work = shutil.copytree(mlp_job.parent, debian.path("/work"))

    def inside(script):
        return debian.run(script, "/work")

    call(ROOT / "tools/dev", "package", "--out", work / "dist")
    inside("apt-get update && apt-get install --yes --no-install-recommends python3-venv")
    assert not [*debian.root.glob("usr/bin/ld"), *debian.root.glob("usr/lib/llvm*")]

    inside("""
        python3 -m venv /venv
        /venv/bin/pip install --no-compile dist/*.whl
        /venv/bin/nebula doctor
        /venv/bin/neb-run --self-test --device cpu
        /venv/bin/nebula train job.toml --out run
        /venv/bin/nebula report run
        /venv/bin/nebula compile job.toml --out bundles
        mv /venv /gone
    """)
    assert_learned(work / "run")

    inside("""
        tar -xf dist/nebula-worker-*.tar.gz -C /opt
        /opt/nebula-worker-*/bin/neb-run --self-test --device cpu
    """)
    inside("apt-get install --yes --no-install-recommends ./dist/nebula-worker_*.deb")
    assert "llvm" not in inside("dpkg-query --show")
    with socket.create_server(("127.0.0.1", 0)) as port:
        address = f"127.0.0.1:{port.getsockname()[1]}"
    inside(f"""
        neb-run bundles/rented --out rented --listen {address} --set train.peer_timeout=60s &
        neb-run bundles/home --out home --peer rented={address} --set train.peer_timeout=60s
        wait $!
    """)
    assert losses(work / "home") == losses(work / "run")
    assert json.loads((work / "rented/summary.json").read_text())["steps"] == 40


@pytest.mark.soak
def test_the_readmes_two_commands_work_in_a_fresh_debian(tmp_path_factory):
    """On the last commit. Only ccache's folder is shared, so the clone has the checkout's path."""
    debian = FreshDebian.create(tmp_path_factory.mktemp("debian"))
    call("git", "clone", ROOT, debian.path(ROOT))
    debian.shared["/root/.cache/ccache"] = call("ccache", "--get-config", "cache_dir").strip()
    commands = re.search(r"```sh\n(tools/dev .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[
        1
    ]
    assert re.findall(r"^tools/dev (\w+)", commands, re.MULTILINE) == ["demo", "test"]
    printed = debian.run(commands, ROOT)
    assert "100% tests passed" in printed
    print(re.search(r"\d+ passed.*", printed)[0])
    assert not debian.path("/usr/local/cuda").exists()
