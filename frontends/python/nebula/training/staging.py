"""Replaces a folder's bundles and record together, whenever the command may be killed.

Both are made in a staging folder. Once the record is there, the change counts, and each later step
can be repeated. The record lists the compiled files, so no other file is ever removed.
"""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from nebula.training.folder import TrainingFolder, write_json
from nebula.training.run_record import RunRecord


@contextmanager
def staged(folder: TrainingFolder) -> Iterator[TrainingFolder]:
    """Yields an empty folder to compile into. Without a `commit`, it is thrown away."""
    stage = TrainingFolder(folder.staging)
    try:
        yield stage
    finally:
        finish(folder)


def commit(stage: TrainingFolder, record: RunRecord) -> None:
    files = sorted(filter(Path.is_file, stage.bundles.rglob("*")))
    listing = {str(file.relative_to(stage.bundles)): _digest(file) for file in files}
    write_json(stage.record_file, replace(record, bundles=listing).as_json())


def finish(folder: TrainingFolder) -> None:
    """Completes a change that was committed, and drops one that was not."""
    stage = TrainingFolder(folder.staging)
    if record := stage.record():
        earlier = folder.record()
        for name in earlier.bundles.keys() - record.bundles.keys() if earlier else ():
            _remove(folder.bundles, name)
        if stage.bundles.exists():
            _move_into(stage.bundles, folder.bundles)
        stage.record_file.replace(folder.record_file)
    shutil.rmtree(stage.path, ignore_errors=True)


def are_whole(folder: TrainingFolder, record: RunRecord) -> bool:
    """Whether the bundles are still as they were compiled."""
    files = {folder.bundles / name: digest for name, digest in record.bundles.items()}
    return bool(files) and all(f.is_file() and _digest(f) == digest for f, digest in files.items())


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _remove(root: Path, name: str) -> None:
    """The folders that it leaves empty go too."""
    if (root / name).resolve().is_relative_to(root.resolve()):
        (root / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()


def _move_into(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for entry in sorted(source.iterdir()):
            _move_into(entry, target / entry.name)
    else:
        source.replace(target)
