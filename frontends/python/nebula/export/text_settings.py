"""The files that turn text into a model's input and end its output: the source's, with what
training settled about stop tokens and languages."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nebula.export.verification import TrainedModel
from nebula.models import hub
from nebula.models.source import copy_tokenizer
from nebula.models.source_form import SourceForm

# For each fact of the prepared data, its key in that file.
_GENERATION_KEYS = {
    "forced_bos_id": "forced_bos_token_id",
    "decoder_start_id": "decoder_start_token_id",
}
_TOKENIZER_KEYS = {"source_language": "src_lang", "target_language": "tgt_lang"}


def write(model: TrainedModel, out: Path) -> None:
    if model.tokenizer:
        copy_tokenizer(model.tokenizer, out)
        if languages := _renamed(model.facts, _TOKENIZER_KEYS):
            file = out / "tokenizer_config.json"
            write_json(file, (json.loads(file.read_bytes()) if file.is_file() else {}) | languages)
    form = SourceForm.load(model.graph.parent) if hub.is_huggingface(model.job) else None
    for name, template in form.chat_templates.items() if form else ():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(template, encoding="utf-8")
    if settings := _generation_settings(model, form):
        write_json(out / "generation_config.json", settings)


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _generation_settings(model: TrainedModel, form: SourceForm | None) -> dict[str, Any]:
    own = dict(form.generation or {}) if form else {}
    changes = _renamed(model.facts, _GENERATION_KEYS)
    ends = _listed(own.get("eos_token_id"))
    if added := [token for token in model.facts.get("stop_ids") or () if token not in ends]:
        changes["eos_token_id"] = ends + added
    if changes:
        # With this mark, transformers 4 would make the settings anew from config.json.
        own.pop("_from_model_config", None)
    return own | changes


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


def _renamed(facts: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: facts[fact] for fact, key in keys.items() if facts.get(fact) is not None}
