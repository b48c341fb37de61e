"""Builds a starting model as release 0.1.0 did, so that the runs it stored go on and export.

It kept a head if the size fitted, froze a kept head under LoRA, and let PyTorch draw whatever the
files lacked. Their checkpoints fit only that model. No new run starts from it.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nebula.job import Job
from nebula.models import peft_loading, pytorch_loading, pytorch_structure
from nebula.models.heads import Head
from nebula.models.pytorch_loading import Loaded


def load(job: Job, class_name: str, head: Head, source: Path) -> Loaded:
    with pytorch_loading.explaining(job):
        config = pytorch_loading.read_config(source, head.settings)
        torch.manual_seed(job.train.seed)
        if job.model.init == "random":
            loaded = Loaded(pytorch_loading.from_config(class_name, config))
        else:
            with _without_adapter(source) as folder:
                model, report = pytorch_loading.from_files(class_name, config, folder)
            drawn = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
            loaded = Loaded(model)
            loaded.record.fresh = sorted(drawn & dict(model.named_parameters()).keys())
    loaded.record.config_changes = pytorch_loading.config_changes(
        loaded.model, head.settings, source
    )
    pytorch_structure.turn_off_layer_drop(loaded.model)
    return loaded


@contextmanager
def _without_adapter(source: Path) -> Iterator[Path]:
    """That release did not install PEFT, so transformers passed over an adapter in the folder."""
    with tempfile.TemporaryDirectory() as view:
        for file in source.iterdir():
            if file.name != peft_loading.CONFIG_FILE:
                Path(view, file.name).symlink_to(file)
        yield Path(view)
