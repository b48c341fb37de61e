"""Finds a Hugging Face model's files, in a folder or on the hub, without importing PyTorch."""

import fnmatch
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nebula import cache, console
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import hub_failures, peft_loading

_DESCRIPTION_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*.tiktoken")
_MODULE_FILES = ("[0-9]_*/config.json", "[0-9]_*/model.safetensors")
# In transformers' order of preference. An index names the shards that hold the weights.
SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")
_WEIGHT_FILES = (*SAFETENSORS_FILES, "pytorch_model.bin", "pytorch_model.bin.index.json")

# A branch may move at any time, so all files come from the commit at which it was first seen.
_commits: dict[str, str] = {}


def is_huggingface(job: Job) -> bool:
    return not job.model.source.lower().endswith(".onnx")


def commit(job: Job) -> str | None:
    """The commit that the files of a hub model come from. None for a folder or an ONNX file."""
    if not is_huggingface(job) or Path(job.model.source).is_absolute():
        return None
    if _reference(job) not in _commits:
        fetch(job, _DESCRIPTION_FILES)
    return _commits[_reference(job)]


def repository(job: Job) -> str | None:
    """`name@commit` of a hub model."""
    return f"{job.model.source}@{found}" if (found := commit(job)) else None


def commits(job: Job) -> dict[str, str]:
    """The commit of each of the job's hub models and tokenizers, by `name@revision`."""
    owners = [
        replace(own, model=replace(own.model, source=own.model.tokenizer))
        if own.model.tokenizer and not is_huggingface(own)
        else own
        for own in job.by_model()
    ]
    return {_reference(own): found for own in owners if (found := commit(own))}


def pin(recorded: Mapping[str, str]) -> None:
    """Takes what `commits` gave in another process. Call it before anything is fetched."""
    _commits.update(recorded)


def description_folder(job: Job) -> Path:
    """A folder with the model's configuration and tokenizer; no weights are downloaded."""
    folder = fetch(job, _DESCRIPTION_FILES)
    if peft_loading.is_adapter(folder):
        raise job.error(
            "model.source",
            f'"{job.model.source}" is a PEFT adapter; give its base model as source, '
            "and this as adapter",
        )
    if not (folder / "config.json").is_file():
        raise job.error(
            "model.source",
            f'"{job.model.source}" has no config.json; '
            "give a folder that `save_pretrained` wrote, a hub name or an .onnx file",
        )
    return folder


def description_digest(folder: Path) -> str:
    """Identifies a model's configuration and tokenizer by their content."""
    return _digest(description_files(folder))


def description_files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [f for f in files if any(fnmatch.fnmatch(f.name, p) for p in _DESCRIPTION_FILES)]


def fetch_weights(job: Job) -> str:
    """Puts the weights beside the description, and identifies them by their content."""
    folder = description_folder(job)
    for name in _WEIGHT_FILES:
        names = standing_for(folder / name)
        if names and (files := _present(fetch(job, names), names)):
            return _digest(files)
    raise job.error(
        "model.source",
        f'"{job.model.source}" has no model.safetensors or pytorch_model.bin; '
        "if it holds an .onnx file, download that and give its path, "
        'or set init = "random" to train from random weights',
    )


def fetch_modules(job: Job) -> None:
    """Gets the subfolders in which sentence-transformers keeps what follows the model."""
    fetch(job, _MODULE_FILES)


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers reads, of a folder that has them."""
    choices = (_present(folder, standing_for(folder / name)) for name in _WEIGHT_FILES)
    return next(filter(None, choices), [])


def standing_for(file: Path) -> list[str]:
    """A weights file's own name, or the names in an index."""
    if file.suffix != ".json":
        return [file.name]
    if not file.is_file():
        return []
    try:
        return sorted(set(map(str, json.loads(file.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{file}: is damaged; download or save the model again") from None


def _present(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]


def _digest(files: Sequence[Path]) -> str:
    return cache.digest({file.name: cache.file_digest(file) for file in files})


def fetch(job: Job, patterns: Sequence[str]) -> Path:
    """The model's folder, with those of its files in it that the patterns select."""
    source = Path(job.model.source)
    if not source.is_absolute():
        return _fetch_from_hub(job, tuple(patterns))
    if not source.is_dir():
        raise job.error("model.source", f"there is no model folder {source}")
    if job.model.revision:
        raise job.error("model.revision", f"revision is for hub models, but {source} is a folder")
    return source


def _reference(job: Job) -> str:
    return f"{job.model.source}@{job.model.revision or 'main'}"


def _fetch_from_hub(job: Job, patterns: tuple[str, ...]) -> Path:
    revision = _commits.get(_reference(job), job.model.revision)
    try:
        folder = _download(job.model.source, revision, patterns)
    except Exception as failure:  # The errors of the hub's HTTP client have no base that we know.
        raise hub_failures.explain(job, revision, failure) from failure
    _commits.setdefault(_reference(job), folder.name)  # Snapshots are named by their commit.
    return folder


@functools.cache
def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    # Only weights take long enough to deserve a bar.
    if console.console.is_interactive and patterns not in (_DESCRIPTION_FILES, _MODULE_FILES):
        enable_progress_bars()
    else:
        disable_progress_bars()
    files, others = list(patterns), None if patterns == _MODULE_FILES else "*/*"
    folder = snapshot_download(
        name, revision=revision, allow_patterns=files, ignore_patterns=others
    )
    return Path(str(folder))
