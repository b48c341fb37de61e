"""Gives a machine some files, and sends only the tensors that it does not hold in any file."""

import gzip
import json
import shlex
import shutil
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from nebula import tools
from nebula.remote import machines
from nebula.remote.site import Site, link

# Pieces that have arrived stay there, so a delivery that broke off goes on where it was.
_INCOMING = "incoming"
_ASSEMBLED = "assembled"

Pieces = Sequence[tuple[int, str]]  # the size and digest of each


@dataclass(frozen=True)
class Range:
    file: str
    offset: int
    size: int


class Delivery:
    def __init__(
        self, site: Site, files: Mapping[str, Path], replacing: str = "", others: Sequence[str] = ()
    ) -> None:
        """`files` has their paths from the cloud's folder.

        Any other file in the folder `replacing` is removed. Those and `others` may give pieces.
        """
        self.site, self._files, self._replacing = site, files, replacing
        self._wanted: dict[str, Pieces] = {}
        self._stale: list[str] = []
        self._held: dict[str, Range] = {}
        self._missing: dict[str, Range] = {}
        if site.is_here or not files:
            return
        listed = [f"--list-contents={path}" for path in (replacing, *others, _INCOMING) if path]
        theirs = json.loads(machines.neb_run(site, *listed))
        ours = json.loads(tools.run("neb-run", *(f"--list-contents={f}" for f in files.values())))
        for name, pieces in theirs.items():
            self._held = dict(_ranges(name, pieces)) | self._held
            if replacing and name.startswith(f"{replacing}/") and name not in files:
                self._stale.append(name)
        for name, file in files.items():
            if ours[str(file)] != theirs.get(name):
                self._wanted[name] = ours[str(file)]
                ranges = _ranges(str(file), ours[str(file)])
                self._missing |= {digest: it for digest, it in ranges if digest not in self._held}

    @property
    def bytes_to_send(self) -> int:
        """Before compression."""
        return sum(piece.size for piece in self._missing.values())

    @property
    def bytes_to_write(self) -> int:
        """The most that it takes of the machine's disk."""
        sizes = (size for pieces in self._wanted.values() for size, _ in pieces)
        return self.bytes_to_send + sum(sizes)

    def make(self, advance: Callable[[float], None]) -> None:
        if self.site.is_here:
            if self._replacing:
                shutil.rmtree(self.site.path / self._replacing, ignore_errors=True)
            for name, file in self._files.items():
                link(file, self.site.path / name)
            return
        if self._missing:
            upload(self.site, _INCOMING, self._missing, advance)
        if self._wanted or self._stale:
            self.site.call("assemble", text="\n".join(self._commands()))

    def _commands(self) -> Iterator[str]:
        """No file is replaced until all are whole, as each may give pieces to another."""
        yield f"rm -rf {_ASSEMBLED}; mkdir {_ASSEMBLED}"
        for index, pieces in enumerate(self._wanted.values()):
            yield "{ :"
            for part in self._joined(pieces):
                yield f"piece {shlex.quote(part.file)} {part.offset} {part.size}"
            yield f"}} >{_ASSEMBLED}/{index}"
        for name in self._stale:
            yield f"rm -f {shlex.quote(name)}"
        for index, name in enumerate(self._wanted):
            yield f"mkdir -p {shlex.quote(str(PurePosixPath(name).parent))}"
            yield f"mv -f {_ASSEMBLED}/{index} {shlex.quote(name)}"
        if self._replacing:
            yield f"find {shlex.quote(self._replacing)} -depth -type d -exec rmdir {{}} + 2>&- || :"
        yield f"rm -rf {_ASSEMBLED} {_INCOMING}"

    def _joined(self, pieces: Pieces) -> list[Range]:
        parts: list[Range] = []
        for size, digest in pieces:
            part = self._held.get(digest) or Range(f"{_INCOMING}/{digest}", 0, size)
            last = parts[-1] if parts else None
            if last and (last.file, last.offset + last.size) == (part.file, part.offset):
                parts[-1] = replace(last, size=last.size + size)
            else:
                parts.append(part)
        return parts


def upload(
    site: Site, folder: str, files: Mapping[str, Range], advance: Callable[[float], None]
) -> None:
    """Makes a file in `folder` of each range."""
    with (
        site.session("unpack", folder) as session,
        gzip.GzipFile(fileobj=session.input, mode="wb", compresslevel=1) as stream,
        tarfile.open(fileobj=stream, mode="w|") as archive,
    ):
        for name, part in files.items():
            member = tarfile.TarInfo(name)
            member.size = part.size
            with Path(part.file).open("rb") as file:
                file.seek(part.offset)
                archive.addfile(member, file)
            advance(part.size)


def _ranges(file: str, pieces: Pieces) -> Iterator[tuple[str, Range]]:
    offset = 0
    for size, digest in pieces:
        yield digest, Range(file, offset, size)
        offset += size
