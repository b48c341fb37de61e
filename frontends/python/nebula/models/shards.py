"""A model's safetensors files. They are known by digests and headers, and need not be here."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nebula import cache
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import hub, hub_failures, tensor_layout
from nebula.models.tensor_layout import Extent

_SHA256 = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class Shard:
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Stored:
    shard: Shard
    extent: Extent


@dataclass(frozen=True)
class Shards:
    job: Job
    folder: Path  # has them once they are downloaded
    files: Sequence[Shard]
    _checked: set[Path] = field(default_factory=set)

    def digest(self) -> str:
        return cache.digest({shard.name: shard.sha256 for shard in self.files})

    def are_here(self) -> bool:
        return all((self.folder / shard.name).is_file() for shard in self.files)

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """By their names in the files."""
        headers = ((shard, self._header(shard)) for shard in self.files)
        return {name: Stored(shard, it) for shard, header in headers for name, it in header.items()}

    def download(self, names: Collection[str] | None = None) -> None:
        """Puts these shards in the folder, or all."""
        wanted = [shard.name for shard in self.files if names is None or shard.name in names]
        if absent := [name for name in wanted if not (self.folder / name).is_file()]:
            hub.fetch(self.job, absent)

    def checked_files(self) -> list[Path]:
        self.download()
        return [self.checked_file(shard) for shard in self.files]

    def checked_file(self, shard: Shard) -> Path:
        if (file := self.folder / shard.name) in self._checked:
            return file
        self.download([shard.name])
        if not file.is_file():
            raise _missing(self.job, shard.name)
        if (digest := cache.file_digest(file)) != shard.sha256:
            raise InputError(
                f"{file.resolve()}: is damaged, or has changed: its SHA-256 is {digest}, not "
                f"{shard.sha256}; delete it, and download or copy it again"
            )
        self._checked.add(file)
        return file

    def read(self, stored: Stored, rows: slice = slice(None)) -> NDArray[Any]:
        return stored.extent.read(self.checked_file(stored.shard), rows)

    def _header(self, shard: Shard) -> dict[str, Extent]:
        file = self.folder / shard.name
        try:
            if file.is_file():
                return tensor_layout.extents(file)
            return tensor_layout.parse(partial(_read_from_hub, self.job, shard.name), shard.size)
        except ValueError as failure:
            raise self.job.error(
                "model.source",
                f'cannot load "{self.job.model.source}": {shard.name} is damaged or cut short '
                f"({failure}); download or save it again",
            ) from None


def find(job: Job) -> Shards | None:
    """None for a model without such files, as one in pytorch_model.bin. It downloads no shard."""
    folder = hub.description_folder(job)
    choices = [
        names for file in hub.SAFETENSORS_FILES if (names := hub.standing_for(folder / file))
    ]
    for names in choices:
        if all((folder / name).is_file() for name in names):
            return Shards(job, folder, [_describe_file(job, folder / name) for name in names])
    if repository := hub.repository(job):

        def note(out: Path) -> None:
            listed = [asdict(shard) for shard in _list_on_hub(job, choices)]
            (out / "shards.json").write_text(json.dumps(listed))

        listing = cache.entry("shards", repository, note) / "shards.json"
        files = [Shard(**shard) for shard in json.loads(listing.read_bytes())]
        return Shards(job, folder, files) if files else None
    if len(choices) > 1:
        raise _missing(job, next(name for name in choices[1] if not (folder / name).is_file()))
    return None


def weights_digest(job: Job) -> str:
    """Identifies a model's weights by their files' content, whatever kind those are."""
    return found.digest() if (found := find(job)) else hub.fetch_weights(job)


def _describe_file(job: Job, file: Path) -> Shard:
    # The hub's cache names a large file by its digest, which spares reading it.
    blob = file.resolve().name if hub.commit(job) else ""
    digest = blob if _SHA256.fullmatch(blob) else cache.file_digest(file)
    return Shard(file.name, file.stat().st_size, digest)


def _list_on_hub(job: Job, choices: Sequence[Sequence[str]]) -> list[Shard]:
    """The first choice is the single file, and any second the shards that the index names."""
    if single := _describe_on_hub(job, choices[0][0]):
        return [single]
    shards = []
    for name in choices[1] if len(choices) > 1 else ():
        if not (shard := _describe_on_hub(job, name)):
            raise _missing(job, name)
        shards.append(shard)
    return shards


def _describe_on_hub(job: Job, name: str) -> Shard | None:
    from huggingface_hub import errors, get_hf_file_metadata

    try:
        about = get_hf_file_metadata(_url(job, name))
    except errors.EntryNotFoundError:
        return None
    except Exception as failure:  # The errors of the hub's HTTP client have no base that we know.
        raise hub_failures.explain(job, hub.commit(job), failure) from failure
    if about.size and _SHA256.fullmatch(about.etag or ""):
        return Shard(name, about.size, str(about.etag))
    # Git itself holds a small file, under another digest.
    return _describe_file(job, hub.fetch(job, [name]) / name)


def _read_from_hub(job: Job, name: str, offset: int, count: int) -> bytes:
    from huggingface_hub import get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
    try:
        with get_session().stream("GET", _url(job, name), headers=headers) as answer:
            if answer.is_error:
                answer.read()
                hf_raise_for_status(answer)
            # A server may send the whole file in place of the part.
            start, data = 0 if answer.status_code == 206 else offset, bytearray()
            for piece in answer.iter_bytes():
                data += piece
                if len(data) >= start + count:
                    break
            return bytes(data[start : start + count])
    except Exception as failure:
        raise hub_failures.explain(job, hub.commit(job), failure) from failure


def _url(job: Job, name: str) -> str:
    from huggingface_hub import hf_hub_url

    return str(hf_hub_url(job.model.source, name, revision=hub.commit(job)))


def _missing(job: Job, name: str) -> InputError:
    return job.error(
        "model.source",
        f'"{job.model.source}" lacks {name}, a file of its weights; download or copy it again',
    )
