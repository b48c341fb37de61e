"""Writes what LoRA trained as an adapter that PEFT loads onto the source model."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from nebula.job import Job
from nebula.models.source import WEIGHTS_FILE, copy_tokenizer
from nebula.models.trained_weights import TrainedWeights

_PREFIX = "base_model.model"


def obstacle(trained: TrainedWeights) -> str | None:
    """PEFT either adapts a layer or replaces it whole."""
    if trained.split:
        return "the low-rank split has changed the model's structure"
    if both := sorted(_layers(trained.adapted) & _layers(trained.replaced)):
        return f"{both[0]} has both LoRA factors and a fully trained weight"
    return None


def write(job: Job, trained: TrainedWeights, model: Path, out: Path) -> None:
    """`model` is the merged model, which has the other weights of each fully trained layer."""
    tensors = {}
    for name in trained.adapted:
        for letter, factor in zip("AB", trained.factors(name), strict=True):
            tensors[f"{_PREFIX}.{_layer(name)}.lora_{letter}.weight"] = np.ascontiguousarray(factor)
    whole_layers = _layers(trained.replaced)
    with safe_open(model / WEIGHTS_FILE, "numpy") as merged:
        for name in merged.keys():  # noqa: SIM118 (it is no dict)
            if _layer(name) in whole_layers:
                tensors[f"{_PREFIX}.{name}"] = merged.get_tensor(name)
    save_file(tensors, out / "adapter_model.safetensors", metadata={"format": "pt"})

    lora = job.settings["model"]["lora"]
    (architecture,) = json.loads((model / "config.json").read_text())["architectures"]
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": job.model.source,
        "revision": job.model.revision,
        "auto_mapping": {"base_model_class": architecture, "parent_library": "transformers"},
        "inference_mode": True,
        "r": lora["rank"],
        "lora_alpha": lora["alpha"],
        "lora_dropout": lora["dropout"],
        "fan_in_fan_out": all(map(trained.is_transposed, trained.adapted)),
        "target_modules": sorted(_layers(trained.adapted)),
        "modules_to_save": sorted(whole_layers) or None,
    }
    (out / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    copy_tokenizer(model, out)


def _layer(weight: str) -> str:
    return weight.rpartition(".")[0]


def _layers(weights: set[str]) -> set[str]:
    return set(map(_layer, weights))
