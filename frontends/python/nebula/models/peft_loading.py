"""Loads a PEFT adapter onto its base model, as its user would."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model"  # of the names in that file


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() and not (folder / "config.json").is_file()


def load(folder: Path, class_name: str, head: Mapping[str, Any]) -> Any:
    """A model of transformers with PEFT's layers in it. `head` has the settings of its head."""
    import peft
    import torch
    import transformers

    config = peft.PeftConfig.from_pretrained(folder)
    if names := head.get("id2label"):
        head = {**head, "num_labels": len(names), "id2label": {int(i): names[i] for i in names}}
    base = getattr(transformers, class_name).from_pretrained(
        config.base_model_name_or_path,
        revision=config.revision,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        **head,
    )
    if (folder / "generation_config.json").is_file():
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    try:
        with warnings.catch_warnings():
            # PEFT would tie the copies of a tied layer, but the adapter holds each of them.
            warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
            return peft.PeftModel.from_pretrained(base, folder).get_base_model()
    except KeyError as failure:
        raise ValueError(f"the adapter lacks {failure}") from failure
