"""How an embedding model makes one vector of a text, as sentence-transformers stores that."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nebula.errors import InputError
from nebula.job import Job
from nebula.models import hub

_MODULES_FILE, _LENGTH_FILE = "modules.json", "sentence_bert_config.json"
_SETTINGS_FILE = "config_sentence_transformers.json"
# In the order in which their vectors are joined, with the flags that older releases write.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def is_described(folder: Path) -> bool:
    return (folder / _MODULES_FILE).is_file()


@dataclass(frozen=True)
class Pooling:
    folder: Path
    modes: Sequence[str]
    later: Sequence[tuple[str, str]] = ()  # the kind and the subfolder of each further module
    length: int | None = None  # at which the library cuts texts
    prompt: str = ""  # what it puts before each
    is_lowercase: bool = False

    @classmethod
    def of(cls, job: Job, folder: Path | None = None) -> "Pooling":
        """That of the model in `folder` if it has one, and else that of the job's source."""
        if not (folder and (folder / "config.json").is_file()):
            folder = hub.description_folder(job)
            if is_described(folder):
                hub.fetch_modules(job)
        try:
            return cls._read(folder)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as failure:
            raise InputError(f"{folder}: cannot use its pooling ({failure})") from None

    @classmethod
    def _read(cls, folder: Path) -> "Pooling":
        if not is_described(folder):
            config = _json(folder / "config.json")
            is_decoder = (config.get("architectures") or [""])[0].endswith("ForCausalLM")
            return cls(
                folder, ["lasttoken" if is_decoder and config.get("is_causal", True) else "mean"]
            )
        modules = [
            (it["type"].rpartition(".")[2], it["path"]) for it in _json(folder / _MODULES_FILE)
        ]
        kinds = [kind for kind, _ in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise ValueError(f"it has the modules {', '.join(kinds)}")
        if modules[0][1] or any(Path(path).name != path or path == ".." for _, path in modules):
            raise ValueError("its modules are not in the usual folders")
        config = _json(folder / modules[1][1] / "config.json")
        modes = config.get("pooling_mode") or [mode for mode in _MODES if config.get(_MODES[mode])]
        modes = [modes] if isinstance(modes, str) else modes
        if not modes or set(modes) - _MODES.keys() or config.get("include_prompt") is False:
            raise ValueError("its mode is unknown, or leaves out the prompt")
        text, settings = (_json(folder / name, {}) for name in (_LENGTH_FILE, _SETTINGS_FILE))
        prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
        is_lowercase = bool(text.get("do_lower_case"))
        return cls(folder, modes, modules[2:], text.get("max_seq_length"), prompt, is_lowercase)

    def files(self) -> list[Path]:
        """Those that sentence-transformers reads beside the model's own."""
        if not is_described(self.folder):
            return []
        parts = [self.folder / it["path"] for it in _json(self.folder / _MODULES_FILE)[1:]]
        own = [self.folder / name for name in (_MODULES_FILE, _LENGTH_FILE, _SETTINGS_FILE)]
        return sorted(
            filter(Path.is_file, [*own, *(it for part in parts for it in part.glob("*"))])
        )

    def write(self, out: Path) -> None:
        for file in self.files():
            (target := out / file.relative_to(self.folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
        if is_described(self.folder):
            return
        config = _json(self.folder / "config.json")
        width = next(
            config[key] for key in ("hidden_size", "n_embd", "d_model", "dim") if key in config
        )
        flags = {flag: mode in self.modes for mode, flag in _MODES.items()}
        modules = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
        ]
        (out / "1_Pooling").mkdir()
        (out / "1_Pooling/config.json").write_text(
            json.dumps({"word_embedding_dimension": width, **flags}, indent=2)
        )
        (out / _MODULES_FILE).write_text(json.dumps(modules, indent=2))

    def apply(self, states: Any, mask: Any) -> Any:
        """From each token's state to a vector for each row, which is padded at its end."""
        import torch

        vectors = torch.cat(
            [_pool(mode, states, mask.float()[:, :, None]) for mode in self.modes], 1
        )
        for kind, path in self.later:
            is_dense = kind == "Dense"
            vectors = _dense(self.folder / path, vectors) if is_dense else unit_length(vectors)
        return vectors


def unit_length(vectors: Any) -> Any:
    return vectors * (vectors * vectors).sum(1, keepdim=True).clamp(min=1e-24).rsqrt()


def _pool(mode: str, states: Any, mask: Any) -> Any:
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, -1e9).amax(1)
    if mode == "weightedmean":
        mask = mask * mask.cumsum(1)
    elif mode == "lasttoken":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    count = mask.sum(1).clamp(min=1e-9)
    return (states * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def _dense(folder: Path, vectors: Any) -> Any:
    """Its weights are constants of the graph, and do not train."""
    import numpy as np
    import torch
    from safetensors.numpy import load_file

    weights = {
        n: torch.tensor(it.astype(np.float32))
        for n, it in load_file(folder / "model.safetensors").items()
    }
    activation = _json(folder / "config.json")["activation_function"].rpartition(".")[2]
    product = torch.nn.functional.linear(
        vectors, weights["linear.weight"], weights.get("linear.bias")
    )
    return getattr(torch.nn.modules, activation)()(product)


def _json(file: Path, usual: Mapping[str, Any] | None = None) -> Any:
    return usual if usual is not None and not file.is_file() else json.loads(file.read_bytes())
