"""Builds the PyTorch model that a job starts from, and exports it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from nebula.errors import InputError
from nebula.job import Job
from nebula.models import (
    hub,
    peft_loading,
    pytorch_additions,
    pytorch_cut_down,
    pytorch_export,
    pytorch_heads,
    pytorch_hollow,
    pytorch_shards,
    pytorch_structure,
    shards,
    source_form,
    source_head,
    special_tokens,
)
from nebula.models.heads import Head, absence_note
from nebula.models.pytorch_draws import drawing
from nebula.models.pytorch_shards import Opened
from nebula.models.pytorch_tracing import Signature, stored_names
from nebula.models.shards import Shards
from nebula.models.source import FACTORS_FILE
from nebula.models.start_record import StartRecord
from nebula.models.starting_weights import Drawn, Source
from nebula.models.tensor_layout import Extent

# Both of PyTorch's exporters lose the dropout inside fused attention.
OPTIONS = {"dtype": torch.float32, "attn_implementation": "eager"}
_LOADING = {"ignore_mismatched_sizes": True, "output_loading_info": True, **OPTIONS}
_GENERATING_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
# Up to here a model is its own cut-down copy.
MOST_PARAMETERS_TO_FILL = 5e7


@dataclass
class Loaded:
    model: Any
    record: StartRecord = field(default_factory=StartRecord)
    head: list[str] = field(default_factory=list)  # the task's own weights, and any that are drawn
    weights: pytorch_export.Weights = field(default_factory=pytorch_export.Weights)
    factors: Mapping[str, Any] = field(default_factory=dict)  # of `model.adapter`


def load(
    job: Job, class_name: str, head: Head, source: Path, may_be_hollow: bool = False
) -> Loaded:
    with explaining(job):
        config = read_config(source, head.settings)
        skeleton = _skeleton(class_name, read_config(source, head.settings))
        pytorch_structure.check(job, skeleton)
        cut_down = None
        if may_be_hollow and skeleton.num_parameters() > MOST_PARAMETERS_TO_FILL:
            cut_down = pytorch_cut_down.build(config, partial(from_config, class_name))
        files = None if job.model.init == "random" else shards.find(job)
        if job.model.init == "random":
            loaded = _draw(job, class_name, config, as_hollow=bool(cut_down))
        else:
            loaded = _load_pretrained(job, class_name, config, head, source, files)
        _add(job, loaded, files)
        sources = loaded.weights.sources
        if cut_down and sources:
            pytorch_structure.turn_off_layer_drop(cut_down)
            loaded.weights = replace(loaded.weights, are_hollow=True, cut_down=cut_down)
        else:
            pytorch_shards.fill(loaded.model, sources, files, sources)
        if class_name == "AutoModelForCausalLM":
            pytorch_structure.check_causal(job, loaded.weights.cut_down or loaded.model)
    complete(job, loaded, head, source)
    return loaded


def _add(job: Job, loaded: Loaded, files: Shards | None) -> None:
    """What is changed counts as fresh, so that it trains beside LoRA and is part of its adapter."""
    sources, record = loaded.weights.sources, loaded.record
    added = pytorch_additions.add(
        job, loaded.model, partial(pytorch_shards.fill, loaded.model, sources, files)
    )
    loaded.factors = added.factors
    if added.changed & set(record.fresh):
        record.notes = [note for note in record.notes if note != absence_note(job)]
    record.fresh, loaded.head = (
        sorted({*it, *added.changed}) for it in (record.fresh, loaded.head)
    )
    kept = {name: source for name, source in sources.items() if name not in added.changed}
    loaded.weights = replace(loaded.weights, sources=kept)


def complete(job: Job, loaded: Loaded, head: Head, source: Path) -> None:
    """Notes how the model differs from its source's configuration."""
    loaded.record.config_changes = config_changes(loaded.model, head.settings, source)
    if ids := special_tokens.new_ids(job):
        loaded.record.config_changes |= special_tokens.config_changes(source, ids.stop)
    if head.binary_classes:
        loaded.record.config_changes[source_head.BINARY_CLASSES_KEY] = list(head.binary_classes)
        setattr(loaded.model.config, source_head.BINARY_CLASSES_KEY, list(head.binary_classes))
    if pytorch_structure.turn_off_layer_drop(loaded.model):
        loaded.record.notes.append("LayerDrop is turned off, so every layer runs in every step")


def save(
    job: Job,
    loaded: Loaded,
    signature: Signature,
    source: Path,
    out: Path,
    frozen: Collection[str] = (),
) -> None:
    """Fills `out` with the model's configuration, its ONNX graph and what that does not name."""
    model = loaded.model
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(out)
    source_form.save(model, source, out)
    loaded.record.save(out)
    if loaded.factors:
        save_file(dict(loaded.factors), out / FACTORS_FILE)
    metadata = {"nebula.fresh_weights": loaded.record.fresh, "nebula.head_weights": loaded.head}
    try:
        pytorch_export.export(
            model, signature, out, metadata, replace(loaded.weights, frozen=frozen)
        )
    except InputError as failure:
        raise job.error("model.source", f'cannot train "{job.model.source}": {failure}') from None


@contextmanager
def explaining(job: Job) -> Iterator[None]:
    """Turns whatever loading raises into an error of the job."""
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as failure:  # transformers has no exception type of its own.
        cause = str(failure).strip().partition("\n")[0]
        raise job.error(
            "model.source", f'cannot load "{job.model.source}" for {job.model.task}: {cause}'
        ) from failure


def read_config(source: Path, settings: Mapping[str, Any]) -> Any:
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **settings)


def from_config(class_name: str, config: Any) -> Any:
    return getattr(transformers, class_name).from_config(config, trust_remote_code=False, **OPTIONS)


def from_files(class_name: str, config: Any, source: Path) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the weights that did not fit."""
    model, report = getattr(transformers, class_name).from_pretrained(
        source, config=config, trust_remote_code=False, **_LOADING
    )
    return model, report


def config_changes(model: Any, settings: Mapping[str, Any], source: Path) -> dict[str, Any]:
    """What turns the source's config.json into that of `model`."""
    keys = set(settings)
    if "num_labels" in keys:
        keys |= {"id2label", "label2id"}
        # The count follows from the names, and is written only over an older one.
        if "num_labels" not in transformers.PreTrainedConfig.get_config_dict(source)[0]:
            keys.remove("num_labels")
    changes = {
        key: getattr(model.config, key) for key in sorted(keys) if hasattr(model.config, key)
    }
    return {"architectures": [type(model).__name__], **changes}


def _skeleton(class_name: str, config: Any) -> Any:
    with torch.device("meta"):
        return from_config(class_name, config)


def _draw(job: Job, class_name: str, config: Any, as_hollow: bool) -> Loaded:
    make = partial(from_config, class_name, config)
    if as_hollow:
        with drawing(job.train.seed, "model", notes=True) as draws:
            model = pytorch_hollow.build(make)
        names = stored_names(model)
        matrices = {names[name]: w for name, w in model.named_parameters() if w.is_meta}
        sources: dict[str, Source] = {
            name: Drawn(draw, Extent("F32", tuple(weight.shape), 0, weight.nbytes))
            for name, weight in matrices.items()
            if weight.dim() >= 2 and (draw := draws.noted(weight))
        }
        if len(sources) == len(matrices):
            weights = pytorch_export.Weights(sources)
            return Loaded(pytorch_hollow.replace_meta(model), weights=weights)
    with drawing(job.train.seed, "model"):
        return Loaded(make())


def _open(job: Job, class_name: str, config: Any, files: Shards | None) -> tuple[Opened, set[str]]:
    """Hollow if it can be. Also returns the weights that were drawn."""
    skeleton = _skeleton(class_name, config)
    with drawing(job.train.seed, "head") as draws:
        opened = files and pytorch_shards.open_hollow(skeleton, files, _LOADING)
    if not opened:
        hub.fetch_weights(job)
        if files:
            files.checked_files()
        with drawing(job.train.seed, "head") as draws:
            opened = Opened(*from_files(class_name, config, hub.description_folder(job)), {})
    # Some families keep the weights that they can do without out of the report.
    return opened, {name for name, w in opened.model.named_parameters() if draws.has_filled(w)}


def _load_pretrained(
    job: Job, class_name: str, config: Any, head: Head, source: Path, files: Shards | None
) -> Loaded:
    # transformers would put PEFT's layers into the model, and report on their weights alone.
    if (source / peft_loading.CONFIG_FILE).exists():
        raise ValueError(
            "it has both weights and a PEFT adapter; give a folder without "
            f"{peft_loading.CONFIG_FILE}, after `merge_and_unload` if the weights lack the adapter"
        )
    stored_classes = list(config.architectures or ())
    stored_type = config.dtype if config.dtype in (torch.bfloat16, torch.float16) else None
    opened, drawn = _open(job, class_name, config, files)
    model, report, sources = opened.model, opened.report, opened.sources
    resized = {name for name, *_ in report["mismatched_keys"]}
    missing = (set(report["missing_keys"]) & _learned_names(model) | drawn) - resized

    own = pytorch_heads.head_weights(model)
    outputs = pytorch_heads.output_weights(model) if source_head.kind_of(class_name) else []
    replaced = own if head.is_foreign else outputs if head.rows else []
    if misfits := sorted(resized - set(replaced)):
        raise ValueError(f"the shape of {misfits[0]} in the weights does not fit config.json")
    has_head = bool(outputs) and outputs[0] not in missing and not head.is_foreign
    # A head is whole or absent, and a model that was saved to generate text has one.
    needs_head = has_head or (
        class_name in _GENERATING_CLASSES and type(model).__name__ in stored_classes
    )
    # A pooler is part of the head for whole texts, and no other head uses it.
    pooler = pytorch_heads.pooler_weights(model)
    if lacking := sorted(missing if needs_head else missing - {*own, *pooler}):
        raise ValueError(_lack(lacking, report["unexpected_keys"]))

    record, fresh = StartRecord(), set(missing)
    if has_head or head.is_foreign:
        if head.is_foreign or head.rows:
            pytorch_shards.fill(model, sources, files, own)
            sources = {name: it for name, it in sources.items() if name not in own}
        load_source = partial(_load_as_stored, job, class_name, source, files)
        with drawing(job.train.seed, "head"):
            fresh |= set(pytorch_heads.fit(model, head, bool(resized), load_source))
        record.remark_on(head)
    elif outputs:
        record.notes.append(absence_note(job))
    elif absent := sorted(missing & set(own)):
        record.warnings.append(
            f"it has no head for {job.model.task}, so one is drawn at random ({_some(absent)})"
        )
    if unused := _unused_in_body(model, report["unexpected_keys"]):
        record.warnings.append(f"config.json has no place for {_some(unused)} of its files")
    record.fresh = sorted(fresh & dict(model.named_parameters()).keys())
    weights = pytorch_export.Weights(sources, narrow_type=stored_type)
    return Loaded(model, record, sorted({*record.fresh, *(own if outputs else ())}), weights)


def _load_as_stored(job: Job, class_name: str, source: Path, files: Shards | None) -> Any:
    """With the source's own head. The rest may be hollow."""
    opened, _ = _open(job, class_name, read_config(source, {}), files)
    own = pytorch_heads.head_weights(opened.model)
    pytorch_shards.fill(opened.model, opened.sources, files, own)
    return opened.model


def _learned_names(model: Any) -> set[str]:
    """Tied weights count once. Buffers of integers, such as positions, are never learned."""
    buffers = (name for name, buffer in model.named_buffers() if buffer.is_floating_point())
    return {*dict(model.named_parameters()), *buffers}


def _unused_in_body(model: Any, unexpected: Collection[str]) -> list[str]:
    """The heads of other tasks are left out by design, but not further layers or biases."""
    parts = dict(model.base_model.named_children()).keys()
    return sorted(
        name
        for name in unexpected
        if name.endswith((".weight", ".bias"))
        and name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in parts
    )


def _lack(names: Sequence[str], unexpected: Collection[str]) -> str:
    instead = f", and hold {_some(sorted(unexpected))} instead" if unexpected else ""
    return (
        f"its files lack {_some(names)}{instead}; download or convert the model again, "
        'or set init = "random" to train all of it from random weights'
    )


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
