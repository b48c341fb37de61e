"""Builds a job's network from a Hugging Face folder: to export it, or to use it once trained."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from nebula.data.tokenizer import Tokenizer
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import hub, pytorch_loading
from nebula.models.pytorch_draws import drawing
from nebula.models.pytorch_loading import Loaded
from nebula.networks.network import Network

_Network = TypeVar("_Network", bound=Network)


def export(
    kind: type[Network], job: Job, loaded: Loaded, source: Path, out: Path, first_release: bool
) -> None:
    """Adds the network's modules to the loaded model, and fills `out` with the starting model."""
    model, record = loaded.model, loaded.record
    own = dict(model.named_parameters()).keys()
    tokenizer = Tokenizer(job, source)
    with nullcontext() if first_release else drawing(job.train.seed, "added"):
        network = kind(model, tokenizer, job)
    frozen: set[str] = set()
    if job.model.init != "random":
        files = hub.weight_files(source)
        if first_release:
            files = [file for file in files if file.suffix == ".safetensors"]
        added = [name for name, _ in model.named_parameters() if name not in own]
        absent = _restore(model, added, files)
        if not first_release:
            _check_whole(job, added, absent)
            loaded.head += added
            origin = "are drawn at random" if absent else "start from those in its files"
            record.notes += [f"the layers that {job.model.task} adds {origin}"] if added else []
        record.fresh += absent
        frozen = own - set(record.fresh) if kind.freezes_source else frozen
    pytorch_loading.save(job, loaded, network.signature(), source, out, frozen)


def _check_whole(job: Job, added: Collection[str], absent: Sequence[str]) -> None:
    if 0 < len(absent) < len(added):
        raise job.error(
            "model.source",
            f'"{job.model.source}" holds layers of {job.model.task}, but no {absent[0]} of the '
            "shape that the job gives it; use the adapter_width and models it was trained with",
        )


def load_trained(kind: type[_Network], job: Job, folder: Path) -> _Network:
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
    added = [name for name, _ in model.named_parameters() if name not in own]
    if absent := _restore(model, added, hub.weight_files(folder)):
        raise InputError(
            f"{folder}: the model has no {absent[0]} of the shape that the job gives it; give the "
            "job and --set options that it was trained with"
        )
    model.eval().requires_grad_(False)
    return network


def _restore(model: Any, names: Collection[str], files: Sequence[Path]) -> list[str]:
    """Reads the weights that transformers does not know. Returns those that the files lack."""
    wanted = {name: model.get_parameter(name) for name in names}
    for file in files:
        for name, values in _read(file, set(wanted)):
            if values.shape == wanted[name].shape:
                wanted.pop(name).data.copy_(values)
    return sorted(wanted)


def _read(file: Path, names: set[str]) -> list[tuple[str, Any]]:
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as stored:
            return [(name, stored.get_tensor(name)) for name in names & set(stored.keys())]
    return [item for item in load_state_dict(file).items() if item[0] in names] if names else []
