"""Checks the tools, the Python packages, the cache, and the files that a job names."""

import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from nebula import __version__, cache, tools
from nebula.console import format_bytes
from nebula.doctor.finding import Finding, Verdict, lacking
from nebula.errors import NebulaError
from nebula.job import Job
from nebula.models import hub

_HUGGING_FACE = ("transformers", "tokenizers", "huggingface_hub", "torch", "onnxscript")
_LITTLE_SPACE_BYTES = 2e9


def check_tools() -> Finding:
    try:
        version = tools.run("neb-run", "--version").split()[-1]
        tools.run("neb-compile", "--help")
    except NebulaError as failure:
        return Finding(Verdict.FAILED, "tools", str(failure))
    folder = tools.find("neb-run").parent
    if version != __version__:
        text = f"{folder} has neb-run {version}, but this is nebula {__version__}; install it again"
        return Finding(Verdict.FAILED, "tools", text)
    return Finding(Verdict.OK, "tools", f"version {version}, in {folder}")


def check_packages(job: Job | None) -> Finding:
    versions = {name: _version(name) for name in _HUGGING_FACE}
    missing = [name for name, version in versions.items() if not version]
    if not missing:
        text = f"transformers {versions['transformers']}, torch {versions['torch']}"
        return Finding(Verdict.OK, "huggingface", text)
    text = f"hub models and text data need {', '.join(missing)}; install the extra [huggingface]"
    return lacking("huggingface", text, is_needed=bool(job and hub.is_huggingface(job)))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def check_cache() -> Finding:
    folder = cache.root()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as failure:
        text = f"cannot write to {folder}: {failure.strerror}; set NEBULA_CACHE_DIR"
        return Finding(Verdict.FAILED, "cache", text)
    free = shutil.disk_usage(folder).free
    verdict = Verdict.WARNING if free < _LITTLE_SPACE_BYTES else Verdict.OK
    return Finding(verdict, "cache", f"{folder} has {format_bytes(free)} free")


def check_files(job: Job, cloud: str | None) -> Iterator[Finding]:
    """A real cloud needs only its own data, and no model: that comes in its bundle."""
    source = Path(job.model.source)
    paths = [source] if source.is_absolute() and not cloud else []
    for data in (part.data for part in job.by_data_set()):
        if cloud in (None, data.cloud):
            paths += [data.prepared] if data.prepared else [*data.train, *data.eval]
    missing = [path for path in paths if not path.exists()]
    for path in missing:
        yield Finding(Verdict.FAILED, "job", f"{job.path} names {path}, which is not here")
    if not missing:
        yield Finding(Verdict.OK, "job", f"{job.path} is valid, and no file of it is missing")
