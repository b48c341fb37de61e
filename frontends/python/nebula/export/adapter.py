"""Writes what LoRA trained as an adapter that PEFT loads onto the source model.

PEFT either adapts a linear layer, or replaces a whole module by a copy of its own. A copy has no
ties, so every module that holds a changed weight is saved, under each name that the weight has.
"""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nebula import console, processes
from nebula.data.classes import class_key
from nebula.data.records import quote_all
from nebula.export import huggingface, safetensors_writer, text_settings
from nebula.export.safetensors_writer import LazyTensor
from nebula.export.trained_weights import Array, TrainedWeights
from nebula.export.verification import TrainedModel
from nebula.job import Job
from nebula.models import hub, peft_loading, source_head
from nebula.models.source_form import SourceForm
from nebula.models.start_record import StartRecord
from nebula.tasks import TASKS

_CLASSIFIERS = ("classifier", "pre_classifier", "score", "classification_head")
# PEFT's name of each task, and its heads, which PEFT expects even if they were frozen. It has no
# name for masked language modelling, where the adapter names the model's class instead.
_PEFT_TASKS = {
    "AutoModelForSequenceClassification": ("SEQ_CLS", _CLASSIFIERS),
    "AutoModelForTokenClassification": ("TOKEN_CLS", _CLASSIFIERS),
    "AutoModelForQuestionAnswering": ("QUESTION_ANS", ("qa_outputs",)),
    "AutoModelForCausalLM": ("CAUSAL_LM", ()),
    "AutoModel": ("FEATURE_EXTRACTION", ()),
    "AutoModelForSeq2SeqLM": ("SEQ_2_SEQ_LM", ()),
}


@dataclass(frozen=True)
class _Layout:
    adapted: list[str]  # linear layers
    biases: list[str]  # the trained ones of those layers
    saved: list[str]  # modules, none inside another


def is_wanted(job: Job) -> bool:
    # An adapter is of no use without the weights that it adapts.
    return bool(job.model.lora) and hub.is_huggingface(job) and job.model.init != "random"


def write(model: TrainedModel, out: Path) -> bool:
    """Makes the folder `out` and returns True, if the model has an adapter."""
    job = model.job
    if not (job.model.lora and is_wanted(job)):
        return False
    task = TASKS.get(job.model.task or "")
    task_type, heads = _PEFT_TASKS.get(task.auto_class if task else "", (None, ()))
    form = SourceForm.load(model.graph.parent)
    fresh = {form.stored_as[name] for name in StartRecord.load(model.graph.parent).fresh}
    layout = _lay_out(form, model.weights, fresh, heads)
    if obstacle := _obstacle(model.weights, layout):
        which = f' "{job.model.name}"' if job.model.name else ""
        console.warn(f"only the merged model{which} is written, and no PEFT adapter: {obstacle}")
        return False

    _warn_of_other_classes(model, form)
    out.mkdir(parents=True, exist_ok=True)
    safetensors_writer.write(out / peft_loading.WEIGHTS_FILE, _tensors(model, form, layout))
    text_settings.write(model, out)
    transposed = (
        model.weights.is_transposed(form.stored_as[f"{n}.weight"]) for n in layout.adapted
    )
    settings = {
        "task_type": task_type,
        "base_model_name_or_path": job.model.source,
        "revision": hub.commit(job),
        "inference_mode": True,
        "r": job.model.lora["rank"],
        "lora_alpha": job.model.lora["alpha"],
        "lora_dropout": job.model.lora["dropout"],
        "fan_in_fan_out": all(transposed),
        "bias": "lora_only" if layout.biases else "none",
        "target_modules": _in_both_releases(form, layout.adapted),
        "modules_to_save": _in_both_releases(form, layout.saved) or None,
    }
    (architecture,) = huggingface.config_changes(model)["architectures"]
    if sys.modules.get("torch"):
        _write_config(settings, architecture, out)
    else:
        processes.call_isolated(_write_config, settings, architecture, out)
    return True


def _lay_out(
    form: SourceForm, trained: TrainedWeights, fresh: Collection[str], heads: Collection[str]
) -> _Layout:
    names = form.stored_as
    factored = {name for name in names if names[name] in trained.adapted}
    adapted = {layer for layer in form.linear_layers if f"{layer}.weight" in factored}
    changed = {name for name in names if names[name] in trained or names[name] in fresh}
    changed -= {f"{layer}.weight" for layer in adapted}
    biases = changed & {f"{layer}.bias" for layer in adapted}

    wanted = {*heads, *(name.rpartition(".")[0] for name in changed - biases)}
    modules = {".".join(name.split(".")[:n]) for name in names for n in range(name.count(".") + 1)}
    # PEFT takes every module whose name ends in one that is listed.
    saved = {it for it in modules if any(f".{it}".endswith(f".{end}") for end in wanted)}
    return _Layout(
        adapted=sorted(layer for layer in adapted if not _is_within(f"{layer}.weight", saved)),
        biases=sorted(bias for bias in biases if not _is_within(bias, saved)),
        saved=sorted(module for module in saved if not _is_within(module, saved)),
    )


def _is_within(name: str, modules: Collection[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def _obstacle(trained: TrainedWeights, layout: _Layout) -> str | None:
    if trained.split:
        return "the low-rank split has changed the model's structure"
    if "" in layout.saved:
        return "a weight that trained belongs to no layer"
    if not layout.adapted:
        return "PEFT would have to replace every layer that has LoRA factors"
    return None


def _warn_of_other_classes(model: TrainedModel, form: SourceForm) -> None:
    """An adapter has no place for class names, and PEFT objects only to another number of them."""
    old = source_head.output_names(form.config)
    new = list(huggingface.config_changes(model).get("id2label", {}).values())
    are_misleading = old != source_head.unnamed(len(old)) and len(new) == len(old)
    same = (list(map(class_key, old)), list(map(str, range(len(old)))))
    if are_misleading and list(map(class_key, new)) not in same:
        console.warn(
            f"the adapter's classes are {quote_all(new)}, but its base model calls them "
            f"{quote_all(old)}; load the base model with the config.json of model/"
        )


def _tensors(model: TrainedModel, form: SourceForm, layout: _Layout) -> dict[str, LazyTensor]:
    merged, tensors = huggingface.tensors(model), {}
    for layer in layout.adapted:
        factors = model.weights.factors(form.stored_as[f"{layer}.weight"])
        for letter, factor in zip("AB", factors, strict=True):
            tensors[f"{layer}.lora_{letter}.weight"] = _held(factor)
    for bias in layout.biases:
        tensors[f"{bias.removesuffix('.bias')}.base_layer.bias"] = merged[form.stored_as[bias]]
    for name, stored in form.stored_as.items():
        if _is_within(name, layout.saved):
            tensors[name] = merged[stored]
    for module in (*layout.adapted, *layout.saved):
        for name in [name for name in tensors if name.startswith(f"{module}.")]:
            tensors[_earlier_name(form, module) + name.removeprefix(module)] = tensors[name]
    return {f"{peft_loading.PREFIX}.{name}": tensor for name, tensor in tensors.items()}


def _earlier_name(form: SourceForm, module: str) -> str:
    """transformers 4 calls a layer what its files do. PEFT would skip it under any other name."""
    weight = f"{module}.weight"
    return (form.file_names or {}).get(weight, weight).rpartition(".")[0]


def _in_both_releases(form: SourceForm, modules: Collection[str]) -> list[str]:
    return sorted({*modules, *(_earlier_name(form, module) for module in modules)})


def _held(factor: Array) -> LazyTensor:
    return LazyTensor("F32", factor.shape, lambda: [factor])


def _write_config(settings: dict[str, Any], architecture: str, out: Path) -> None:
    import peft

    config = peft.LoraConfig(**settings)
    # PEFT keeps these in a set, whose order differs from one process to the next.
    config.target_modules = sorted(config.target_modules)
    model_class = {"base_model_class": architecture, "parent_library": "transformers"}
    config.save_pretrained(out, auto_mapping_dict=None if config.task_type else model_class)
