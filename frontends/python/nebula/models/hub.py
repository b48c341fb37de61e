"""Finds a Hugging Face model's files, in a folder or on the hub, without importing PyTorch."""

import fnmatch
import functools
from collections.abc import Sequence
from pathlib import Path

from nebula import cache, console
from nebula.errors import InputError
from nebula.job import Job

_DESCRIPTION_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*.tiktoken")
# In order of preference.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def is_huggingface(job: Job) -> bool:
    return not job.model.source.lower().endswith(".onnx")


def description_folder(job: Job) -> Path:
    """A folder with the model's configuration and tokenizer; no weights are downloaded."""
    folder = _fetch(job, _DESCRIPTION_FILES)
    if not (folder / "config.json").is_file():
        raise job.error(
            "model.source",
            f'"{job.model.source}" has no config.json; '
            "give a folder that `save_pretrained` wrote, a hub name or an .onnx file",
        )
    return folder


def description_digest(folder: Path) -> str:
    """Identifies a model's configuration and tokenizer by their content."""
    return _digest(_matching(folder, _DESCRIPTION_FILES))


def fetch_weights(job: Job) -> str:
    """Puts the weights beside the description, and identifies them by their content."""
    for pattern in _WEIGHT_FILES:
        if files := _matching(_fetch(job, [pattern]), [pattern]):
            return _digest(files)
    raise job.error(
        "model.source",
        f'"{job.model.source}" has no model.safetensors or pytorch_model.bin; '
        "if it holds an .onnx file, download that and give its path, "
        'or set init = "random" to train from random weights',
    )


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [file for file in files if any(fnmatch.fnmatch(file.name, p) for p in patterns)]


def _digest(files: Sequence[Path]) -> str:
    return cache.digest({file.name: cache.file_digest(file) for file in files})


def _fetch(job: Job, patterns: Sequence[str]) -> Path:
    source = Path(job.model.source)
    if not source.is_absolute():
        try:
            return _download(job.model.source, job.model.revision, tuple(patterns))
        except (OSError, ValueError) as failure:
            raise _not_fetched(job, failure) from failure
    if not source.is_dir():
        raise job.error("model.source", f"there is no model folder {source}")
    if job.model.revision:
        raise job.error("model.revision", f"revision is for hub models, but {source} is a folder")
    return source


@functools.cache
def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    # Only weights take long enough to deserve a bar.
    if console.console.is_interactive and patterns != _DESCRIPTION_FILES:
        enable_progress_bars()
    else:
        disable_progress_bars()
    files = list(patterns)
    folder = snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns="*/*")
    return Path(str(folder))


def _not_fetched(job: Job, failure: Exception) -> InputError:
    cause = str(failure).strip().partition("\n")[0]
    revision = f" at revision {job.model.revision}" if job.model.revision else ""
    return job.error(
        "model.source",
        f'"{job.model.source}" is no folder beside the job, and the Hugging Face hub did not give '
        f"it{revision} ({cause}); check the name, or run `hf auth login` for a gated model",
    )
