"""Data sets of the `datasets` library, by name. Each split is cached as a Parquet file."""

import functools
import urllib.parse
from pathlib import Path

from filelock import FileLock

from nebula import cache, console, processes
from nebula.errors import InputError

# A split may be a part, such as train[:10%], and is also the name that errors show.
_PLAIN = "[]:+"


def path_of(split: str, name: str | None, subset: str | None, revision: str | None) -> Path:
    folder = cache.entry("datasets", [name, subset, revision], lambda _: None)
    return folder / f"{urllib.parse.quote(split, _PLAIN)}.parquet"


def split_of(path: Path) -> str:
    return urllib.parse.unquote(path.stem)


@functools.cache
def fetch(paths: tuple[Path, ...], name: str, subset: str | None, revision: str | None) -> None:
    """Brings the files of `path_of` up to date."""
    with console.working(f"Loading the data set {name}"):
        processes.call_isolated(_fetch, paths, name, subset, revision)


def _fetch(paths: tuple[Path, ...], name: str, subset: str | None, revision: str | None) -> None:
    import datasets

    datasets.disable_progress_bars()
    for path in paths:
        try:
            rows = datasets.load_dataset(name, subset, split=split_of(path), revision=revision)
        except Exception as failure:  # The library has no exception type of its own.
            cause = " ".join(str(failure).split())
            raise InputError(f'cannot load the data set "{name}": {cause}') from None
        stamp, partial = path.with_suffix(".fingerprint"), path.with_suffix(".partial")
        with FileLock(path.with_suffix(".lock")):
            if not (path.is_file() and stamp.is_file() and stamp.read_text() == rows._fingerprint):
                rows.to_parquet(partial)
                partial.replace(path)
                stamp.write_text(rows._fingerprint)
