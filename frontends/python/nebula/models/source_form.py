"""How a Hugging Face model was stored, noted while it is loaded, to write it back the same way.

What transformers holds in memory differs from its files: it renames weights and rewrites the
configuration, in ways that its earlier releases cannot read.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nebula.errors import InputError

_FILE = "form.json"


@dataclass(frozen=True)
class SourceForm:
    """Weights and modules go by their names in memory, which are those of the graph."""

    config: Mapping[str, Any]  # the source's own config.json
    generation: Mapping[str, Any] | None  # its settings for generation, from either file
    # Each stored weight's name in the files. None if transformers splits or joins some to load
    # them, so that names are not enough.
    file_names: Mapping[str, str] | None
    stored_as: Mapping[str, str]  # for every weight; tied ones are stored once
    output_weight: str | None  # the matrix that gives a language model's logits
    linear_layers: Sequence[str]
    chat_templates: Mapping[str, str]  # those that lie in a subfolder, by their paths

    @classmethod
    def load(cls, folder: Path) -> "SourceForm":
        return cls(**json.loads((folder / _FILE).read_bytes()))


def save(model: Any, source: Path, out: Path) -> None:
    """Notes in `out` the form of the PyTorch model that was built from the folder `source`."""
    import torch
    from transformers.pytorch_utils import Conv1D

    from nebula.models.pytorch_tracing import stored_names

    modules = dict(model.named_modules(remove_duplicate=False))
    output = model.get_output_embeddings()
    config = json.loads((source / "config.json").read_bytes())
    form = SourceForm(
        config=config,
        generation=_generation_settings(config, source) if model.can_generate() else None,
        file_names=file_names(model),
        stored_as=stored_names(model),
        output_weight=next((f"{n}.weight" for n, m in modules.items() if m is output), None),
        linear_layers=[n for n, m in modules.items() if isinstance(m, torch.nn.Linear | Conv1D)],
        chat_templates={
            str(file.relative_to(source)): file.read_text(encoding="utf-8")
            for file in source.glob("additional_chat_templates/*.jinja")
        },
    )
    (out / _FILE).write_text(json.dumps(asdict(form)))


def _generation_settings(config: Mapping[str, Any], source: Path) -> dict[str, Any]:
    from transformers import GenerationConfig

    if (file := source / "generation_config.json").is_file():
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as failure:
            raise InputError(f"{file}: cannot be read ({failure}); mend or remove it") from None
    keys = GenerationConfig().to_dict().keys() - {"transformers_version"}
    return {key: value for key, value in config.items() if key in keys and value is not None}


def file_names(model: Any) -> dict[str, str] | None:
    """See `SourceForm`."""
    from transformers.core_model_loading import revert_weight_conversion

    shapes = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    renamed = {id(tensor): name for name, tensor in revert_weight_conversion(model, shapes).items()}
    if renamed.keys() != set(map(id, shapes.values())):
        return None
    return {name: renamed[id(tensor)] for name, tensor in shapes.items()}
