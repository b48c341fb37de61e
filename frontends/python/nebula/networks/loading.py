"""Builds a job's network from a Hugging Face folder: to export it, or to use it once trained."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open

from nebula.data.tokenizer import Tokenizer
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import pytorch_loading
from nebula.networks.network import Network

_Network = TypeVar("_Network", bound=Network)


def export(kind: type[Network], job: Job, source: Path, out: Path) -> None:
    """Fills `out` with the starting model, as a Hugging Face folder with an ONNX graph."""
    loaded = pytorch_loading.load(job, kind.auto_class, {}, source)
    own = dict(loaded.model.named_parameters()).keys()
    network = kind(loaded.model, Tokenizer(job, source), job)
    is_pretrained = job.model.init != "random"
    fresh = [*loaded.fresh, *_restore_added(loaded.model, own, source)] if is_pretrained else []
    frozen = own - set(fresh) if kind.freezes_source and is_pretrained else set()
    pytorch_loading.save(job, loaded.model, network.signature(), out, fresh, frozen)


def load_trained(kind: type[_Network], job: Job, folder: Path) -> _Network:
    import transformers

    if not (folder / "config.json").is_file():
        raise InputError(
            f'{folder}: model "{job.model.name}" is not here; give the --out folder of '
            "`nebula train`, or of `nebula export` with the runs of all clouds"
        )
    transformers.logging.disable_progress_bar()
    try:
        model = getattr(transformers, kind.auto_class).from_pretrained(folder, dtype=torch.float32)
    except (OSError, ValueError, RuntimeError) as failure:
        cause = str(failure).strip().partition("\n")[0]
        raise InputError(f"{folder}: cannot load this for {job.model.task} ({cause})") from None
    own = dict(model.named_parameters()).keys()
    network = kind(model, Tokenizer(job, folder), job)
    if absent := _restore_added(model, own, folder):
        raise InputError(
            f"{folder}: the model has no {absent[0]} of the shape that the job gives it; give the "
            "job and --set options that it was trained with"
        )
    model.eval().requires_grad_(False)
    return network


def _restore_added(model: Any, own: Collection[str], folder: Path) -> list[str]:
    """Reads the weights that transformers does not know. Returns those that the folder lacks."""
    wanted = {name: weight for name, weight in model.named_parameters() if name not in own}
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as stored:
            for name in wanted.keys() & set(stored.keys()):
                if (values := stored.get_tensor(name)).shape == wanted[name].shape:
                    wanted.pop(name).data.copy_(values)
    return sorted(wanted)
