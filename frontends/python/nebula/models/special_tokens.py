"""`model.special_tokens`: the source's tokenizer and configuration, with tokens added."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nebula import cache
from nebula.job import Job
from nebula.models import hub

_TOKENIZER_FILE = "tokenizer.json"


def folder_with(job: Job) -> Path:
    """The source's own folder, if the job adds none."""
    source = hub.description_folder(job)
    if not (tokens := job.model.special_tokens):
        return source
    if not (source / _TOKENIZER_FILE).is_file():
        raise job.error("model.special_tokens", f"to add tokens, the model needs {_TOKENIZER_FILE}")
    if not all(token.strip() for token in tokens):
        raise job.error("model.special_tokens", "a special token may not be blank")
    if (source / "modules.json").is_file():
        hub.fetch_modules(job)
    key = [hub.description_digest(source), tokens]
    return cache.entry("tokenizers", key, lambda out: _write(source, tokens, out))


def new_ids(job: Job) -> range:
    if not job.model.special_tokens:
        return range(0)
    return range(
        *(_load(it).get_vocab_size() for it in (hub.description_folder(job), folder_with(job)))
    )


def check_adapter(job: Job, adapter: Path) -> None:
    """The embeddings that an adapter learned are of use only to the same tokens."""
    if not all((it / _TOKENIZER_FILE).is_file() for it in (adapter, folder_with(job))):
        return
    ours, theirs = _load(folder_with(job)), _load(adapter).get_added_tokens_decoder()
    known = _load(hub.description_folder(job)).get_vocab_size()
    added = {id_: token.content for id_, token in sorted(theirs.items()) if id_ >= known}
    if any(ours.token_to_id(token) != id_ for id_, token in added.items()):
        line = f"special_tokens = {json.dumps(list(added.values()), ensure_ascii=False)}"
        raise job.error(
            "model.adapter", f"the adapter was trained with added tokens; put {line} under [model]"
        )


def config_changes(source: Path, rows: int) -> dict[str, Any]:
    """What gives the source's config.json at least so many embeddings."""
    config = json.loads((source / "config.json").read_bytes())
    text = config.get("text_config") or config
    size = {"vocab_size": max(rows, text.get("vocab_size", 0))}
    return size if text is config else {"text_config": text | size}


def _load(folder: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / _TOKENIZER_FILE))


def _write(source: Path, tokens: Sequence[str], out: Path) -> None:
    for file in hub.description_files(source):
        shutil.copyfile(file, out / file.name)
    for file in source.glob("[0-9]_*/*"):
        (out / file.parent.name).mkdir(exist_ok=True)
        (out / file.parent.name / file.name).symlink_to(file.resolve())
    tokenizer = _load(source)
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(str(out / _TOKENIZER_FILE))
    _patch(out / "config.json", config_changes(source, tokenizer.get_vocab_size()))
    # Where this file lists the added tokens too, transformers goes by it.
    settings = out / "tokenizer_config.json"
    if settings.is_file() and "added_tokens_decoder" in json.loads(settings.read_bytes()):
        added = json.loads(tokenizer.to_str())["added_tokens"]
        _patch(settings, {"added_tokens_decoder": {str(token.pop("id")): token for token in added}})


def _patch(file: Path, changes: dict[str, Any]) -> None:
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes, indent=2) + "\n")
