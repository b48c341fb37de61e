"""Packs what is in build/ as a wheel that carries its libraries, and as two forms of the worker.

So the packages hold the very binaries that the tests ran, and nothing is compiled twice.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from pathlib import Path

from nebula.remote import worker_folder

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
SELF_TEST = "share/nebula/self-test"
CPU_TARGETS = {"x86_64": ["x86-64-v2", "x86-64-v3", "x86-64-v4"], "aarch64": ["armv8-a"]}
LINKER = "ld.lld-22"

CONTROL = """\
Package: nebula-worker
Version: {version}
Architecture: {architecture}
Maintainer: The Nebula authors
Installed-Size: {kibibytes}
Depends: {depends}
Suggests: openmpi-bin
Section: science
Priority: optional
Description: runs one cloud of a Nebula training job
 Nebula trains one model across clouds joined by slow links. This package holds
 neb-run, which runs the bundle that was compiled for a cloud. It needs neither
 LLVM nor Python.
"""


def call(*command: str | Path, folder: Path | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def only(paths: Iterable[Path]) -> Path:
    (path,) = paths
    return path


def write_cpu_self_tests(folder: Path) -> None:
    targets = (f"cpu:{target}" for target in CPU_TARGETS[platform.machine()])
    call(BUILD / "test/bin/neb-write-self-test", folder, *targets)


def install(prefix: Path, cpu_self_tests: Path, *options: str) -> None:
    call("cmake", "--install", BUILD, "--prefix", prefix, "--strip", *options)
    # The build's own is for this machine's processor, and a package may meet any.
    shutil.rmtree(prefix / SELF_TEST / "cpu")
    for target in cpu_self_tests.glob("cpu.*"):
        shutil.copytree(target, prefix / SELF_TEST / target.name)


def add_licences(programs: Iterable[Path], folder: Path, *packages: str) -> None:
    """Those of these Debian packages, and of the ones that hold the programs' libraries."""
    needed = {path for file in programs for path in re.findall(r"=> (/\S+)", call("ldd", file))}
    # dpkg knows a library under /lib or under /usr/lib, whichever its package said.
    patterns = (str(Path(path).resolve()).replace("/usr", "*", 1) for path in needed)
    owners = call("dpkg-query", "--search", *patterns)
    for package in {*packages, *re.findall(r"^[^:, ]+", owners, re.MULTILINE)}:
        shutil.copy(f"/usr/share/doc/{package}/copyright", folder / f"{package}.copyright")


def pack_wheel(scratch: Path, cpu_self_tests: Path, out: Path) -> Path:
    module = (sys.executable, "-m")
    python_only = ("--config-settings=wheel.cmake=false", "--config-settings=wheel.platlib=true")
    call(*module, "pip", "wheel", "--no-deps", *python_only, "--wheel-dir", scratch / "bare", ROOT)
    call(*module, "wheel", "unpack", only(scratch.glob("bare/*.whl")), "--dest", scratch / "tree")
    tree = only(scratch.glob("tree/*"))
    native = tree / "nebula/native"
    install(native, cpu_self_tests)
    # The compiler links a cloud's kernels with it.
    shutil.copy(shutil.which(LINKER) or LINKER, native / "bin" / LINKER)
    add_licences(native.glob("bin/*"), only(tree.glob("*.dist-info")) / "licenses", "lld-22")
    call(*module, "wheel", "pack", tree, "--dest-dir", scratch)
    call(*module, "auditwheel", "repair", only(scratch.glob("*.whl")), "-w", scratch / "whole")
    wheel = only(scratch.glob("whole/*.whl"))
    return Path(shutil.move(wheel, out / wheel.name))


def pack_worker(scratch: Path, cpu_self_tests: Path, out: Path) -> Path:
    tree = scratch / "worker"
    install(tree / "usr", cpu_self_tests, "--component", "worker")
    (documents := tree / "usr/share/doc/nebula-worker").mkdir(parents=True)
    shutil.copy(ROOT / "LICENSE", documents / "copyright")
    # dpkg-shlibdeps insists on this file, but needs nothing in it.
    (scratch / "debian").mkdir()
    (scratch / "debian/control").touch()
    depends = call("dpkg-shlibdeps", "-O", tree / "usr/bin/neb-run", folder=scratch)
    architecture = call("dpkg", "--print-architecture").strip()
    control = CONTROL.format(
        version=VERSION,
        architecture=architecture,
        kibibytes=call("du", "-sk", tree).split()[0],
        depends=depends.strip().partition("=")[2],
    )
    (tree / "DEBIAN").mkdir()
    (tree / "DEBIAN/control").write_text(control)
    call("chmod", "-R", "u=rwX,go=rX", tree)
    package = out / f"nebula-worker_{VERSION}_{architecture}.deb"
    call("dpkg-deb", "--build", "--root-owner-group", tree, package)
    return package


def pack_worker_folder(scratch: Path, cpu_self_tests: Path, out: Path) -> Path:
    """The folder that `nebula run` sends, with the self-test and the licences."""
    tree = scratch / f"nebula-worker-{VERSION}"
    install(tree, cpu_self_tests, "--component", "worker")
    program = (tree / "bin/neb-run").rename(scratch / "neb-run")
    for name, file in worker_folder.list_files(program).items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, tree / name)
        (tree / name).chmod(0o755)
    (documents := tree / "share/doc").mkdir()
    shutil.copy(ROOT / "LICENSE", documents / "copyright")
    add_licences([program], documents)
    archive = out / f"{tree.name}-{platform.machine()}.tar.gz"
    call("tar", "--owner=0", "--group=0", "-czf", archive, "-C", scratch, tree.name)
    return archive


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev package", description=__doc__)
    parser.add_argument("--out", type=Path, default=BUILD / "dist", help="default: build/dist")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_cpu_self_tests(cpu_self_tests := Path(scratch, "self-test"))
        for pack in (pack_worker, pack_worker_folder, pack_wheel):
            file = pack(Path(scratch), cpu_self_tests, out)
            print(f"{file}: {file.stat().st_size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
