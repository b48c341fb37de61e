"""`neb-run` with every library that it needs, as one folder that runs from any place.

bin/neb-run       the launcher, neb-run.sh
libexec/          the program, and the loader of this machine's C library
lib/              the libraries that it always uses
lib/system/       the C and C++ libraries, for a machine whose own are older
"""

import re
import subprocess
import tarfile
from dataclasses import dataclass
from functools import cache as memoized
from pathlib import Path

from nebula import __version__, cache, console, tools

_LAUNCHER = Path(__file__).with_name("neb-run.sh")
_SYSTEM = ("libc.so", "libm.so", "libresolv.so", "libstdc++.so", "libgcc_s.so")
# Drivers that were built for an older C library ask for these, which must match the one in use.
_COMPANIONS = (
    *("libanl.so.1", "libdl.so.2", "libpthread.so.0", "libresolv.so.2", "librt.so.1"),
    "libutil.so.1",
)


@dataclass(frozen=True)
class Worker:
    name: str  # differs whenever a file does
    files: dict[str, Path]  # by their paths in the folder

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files.values())

    def archive(self) -> Path:
        def pack(entry: Path) -> None:
            console.say("Packing the worker")
            with tarfile.open(entry / "worker.tar.gz", "w:gz", compresslevel=6) as packed:
                for name, file in self.files.items():
                    member = tarfile.TarInfo(name)
                    member.size, member.mode = file.stat().st_size, 0o755
                    with file.open("rb") as content:
                        packed.addfile(member, content)

        return cache.entry("workers", self.name, pack) / "worker.tar.gz"


@memoized
def installed() -> Worker:
    """That of this release's `neb-run`."""
    files = list_files(tools.find("neb-run"))
    digest = cache.digest({name: cache.file_digest(file) for name, file in files.items()})
    return Worker(f"{__version__}-{digest[:12]}", files)


def list_files(program: Path) -> dict[str, Path]:
    listing = subprocess.check_output(["ldd", program], text=True)
    libraries = {
        name: Path(path) for name, path in re.findall(r"(?m)^\s*([^/\s]+) => (/.*) \(0x", listing)
    }
    (loader,) = re.findall(r"(?m)^\s*(/\S*/ld-\S*)", listing)
    files = {"bin/neb-run": _LAUNCHER, "libexec/neb-run": program}
    files["libexec/neb-run-loader"] = Path(loader)
    libraries |= {name: libraries["libc.so.6"].with_name(name) for name in _COMPANIONS}
    for name, path in sorted(libraries.items()):
        is_system = name.startswith(_SYSTEM) or name in _COMPANIONS
        files[f"lib/system/{name}" if is_system else f"lib/{name}"] = path
    return files
