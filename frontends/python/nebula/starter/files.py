"""Finds the files to train and to evaluate on, by their usual names."""

import re
from collections.abc import Sequence
from pathlib import Path

from nebula.errors import InputError

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
# A test set is not among them: it is kept for the end, and often has no labels.
_EVALUATION = re.compile(r"(?<![a-z])(dev|validation|valid|val|eval)(?![a-z])", re.IGNORECASE)
_TEST = re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE)


def training_files(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for those of its files that have "train" in their names."""
    files = []
    for path in paths:
        found = _named(path, _TRAIN) if path.is_dir() else [path]
        if len({file.suffix for file in found}) != 1:
            cause = "of several formats" if found else "none"
            raise InputError(
                f'{path}: this is a folder, and its files with "train" in their names are {cause}; '
                "name the data files themselves"
            )
        files += found
    if any(_TRAIN.search(file.name) for file in files):
        for file in files:
            is_kept_apart = _EVALUATION.search(file.name) or _TEST.search(file.name)
            if is_kept_apart and not _TRAIN.search(file.name):
                raise InputError(
                    f"{file}: by its name this is not for training; name only the files to train "
                    "on, and one to score on with --eval"
                )
    return files


def evaluation_files(train: Sequence[Path]) -> list[Path]:
    """Those named like the first of `train`, as dev.csv is like train.csv."""
    first = train[0]
    if not _TRAIN.search(first.name):
        return []
    shape = _shape(first, _TRAIN)
    alike = [
        file for file in _named(first.parent, _EVALUATION) if _shape(file, _EVALUATION) == shape
    ]
    return [file for file in alike if file not in train]


def _named(folder: Path, word: re.Pattern[str]) -> list[Path]:
    files = (file for file in folder.iterdir() if not file.name.startswith("."))
    return sorted(file for file in files if word.search(file.name) and file.is_file())


def _shape(file: Path, word: re.Pattern[str]) -> str:
    """The name without its split, and without the numbers of a shard."""
    return re.sub(r"-\d+-of-\d+", "", word.sub("*", file.name))
