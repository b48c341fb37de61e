"""Results kept between runs, each in a folder named by everything that went into it."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

_PRIVATE = 0o700


def root() -> Path:
    if folder := os.environ.get("NEBULA_CACHE_DIR"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nebula"


def digest(value: object) -> str:
    """Hashes a JSON-like value; paths count as their text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """A file's SHA-256. A large file is read again only after it has changed."""
    status = path.stat()
    if status.st_size < 16 << 20:
        return _read_digest(path)
    stamp = [path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    folder = entry("digests", stamp, lambda out: (out / "sha256").write_text(_read_digest(path)))
    return (folder / "sha256").read_text()


def entry(kind: str, key: object, make: Callable[[Path], object]) -> Path:
    """The folder for `key`. If it is absent, `make` fills an empty one, which appears whole."""
    folder = root() / kind / digest(key)[:32]
    _make_private(folder.parent)
    if folder.exists():
        return folder
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
                partial = Path(scratch, "entry")
                partial.mkdir(_PRIVATE)
                make(partial)
                partial.rename(folder)
    return folder


def _make_private(folder: Path) -> None:
    """Closes one of the cache's own folders. The root may be a place that the user shares."""
    folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
    status = folder.stat()
    is_open = status.st_mode & 0o777 & ~_PRIVATE
    if is_open and status.st_uid == os.getuid() and os.access(folder, os.W_OK):
        folder.chmod(_PRIVATE)


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
