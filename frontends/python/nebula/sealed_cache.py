"""Cache entries that list their files' digests, so that a damaged one is made again, not used."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from nebula import cache

_SEAL_FILE = "sha256.json"


def entry(kind: str, key: object, make: Callable[[Path], object]) -> Path:
    """As `cache.entry`, for a folder without subfolders."""

    def make_and_seal(out: Path) -> None:
        make(out)
        (out / _SEAL_FILE).write_text(json.dumps(_digests(out)))

    folder = cache.entry(kind, key, make_and_seal)
    if is_intact(folder):
        return folder
    shutil.rmtree(folder)
    return cache.entry(kind, key, make_and_seal)


def is_intact(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _SEAL_FILE).read_bytes()) == _digests(folder))
    except (OSError, ValueError):
        return False


def _digests(folder: Path) -> dict[str, str]:
    files = (file for file in folder.iterdir() if file.name != _SEAL_FILE)
    return {file.name: cache.file_digest(file) for file in files}
