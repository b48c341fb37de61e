"""Writes DIR/model/ from a checkpoint."""

import json
import tempfile
from pathlib import Path

from nebula.data.tokenizer import tokenizer_folder
from nebula.errors import InputError
from nebula.inputs import Inputs
from nebula.models import hub
from nebula.models.source import copy_tokenizer
from nebula.tasks.preparation import is_text
from nebula.training.checkpoints import Checkpoint
from nebula.training.folder import write_json

_VERSION = 1
_ORIGIN_FILE = "nebula.json"


def write(inputs: Inputs, checkpoint: Checkpoint, out: Path) -> None:
    """`out` appears whole, and replaces only an earlier export of the same job."""
    if out.exists() and _plan_hash(out) != checkpoint.plan_hash:
        raise InputError(f"{out} holds another model; choose another --out folder, or remove it")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "new")
        partial.mkdir()
        inputs.model.write(checkpoint.weights, partial)
        origin = {"version": _VERSION, "plan_hash": checkpoint.plan_hash, "step": checkpoint.step}
        if not hub.is_huggingface(inputs.job) and is_text(inputs.job):
            copy_tokenizer(tokenizer_folder(inputs.job), partial)
            origin["label_names"] = inputs.data.label_names
        write_json(partial / _ORIGIN_FILE, origin)
        if out.exists():
            out.rename(Path(scratch, "old"))
        partial.rename(out)


def _plan_hash(model: Path) -> str | None:
    try:
        return json.loads((model / _ORIGIN_FILE).read_bytes())["plan_hash"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
