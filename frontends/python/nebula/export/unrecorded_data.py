"""Finds the data of a run that did not record it, as none of release 0.1 did."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from nebula import console
from nebula.data import manifest as manifests
from nebula.data.manifest import Manifest
from nebula.data.records import quote_all
from nebula.data.tokenizer import hide_pytorch
from nebula.export.checkpoint import Checkpoint
from nebula.job import Job
from nebula.tasks import preparation

_CURE = "give the data/ folder of the run's bundle with --data, or list them in label_names"


def in_bundles(job: Job, checkpoint: Checkpoint) -> Iterator[Manifest]:
    """The run's own data, if its bundles lie beside the job or the run folders."""
    above = checkpoint.shares[0].folder.absolute().parents
    # `nebula train` keeps the data in its bundles, whatever plan they have come to hold.
    found = [folder.with_name("bundles") for folder in above if folder.name == "clouds"]
    for folder in (job.path.parent, *above[2:4]):
        plans = folder.glob("*/plan.json")
        found += [plan.parent for plan in plans if _plan_hash(plan) == checkpoint.plan_hash]
    for bundles in found:
        data = bundles / (job.data.cloud or job.clouds[0].name) / "data"
        for folder in (data / (job.data.name or ""), data):
            if (folder / manifests.FILE_NAME).is_file():
                yield Manifest.load(folder)


def prepare_again(job: Job, checkpoint: Checkpoint) -> Manifest:
    """The job's data as it is now. Its classes must explain the accuracy that the run measured."""
    hide_pytorch()
    data = preparation.prepare_cached(job)
    if not data.label_names or job.data.label_names:
        return data
    classes = quote_all(data.label_names)
    runs = [share.folder.parents[1] for share in checkpoint.shares] if job.data.eval else []
    verdicts = [verdict for run in runs if (verdict := _scores_alike(run, data)) is not None]
    if not all(verdicts):
        raise job.error(
            "data.train",
            f"the data's classes are now {classes}, and do not give the run's accuracy; {_CURE}",
        )
    if not verdicts:
        console.warn(
            f"this run did not record its classes, and the data now has {classes}; "
            f"if those are not the run's, {_CURE}"
        )
    return data


def _plan_hash(plan: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(plan.read_bytes())["plan_hash"]
    return None


def _scores_alike(run: Path, data: Manifest) -> bool | None:
    """None if the run kept no predictions for these rows."""
    with suppress(OSError, ValueError, LookupError, TypeError, SafetensorError):
        last = json.loads((run / "eval.jsonl").read_bytes().splitlines()[-1])
        predicted = load_file(run / f"predictions/step-{last['step']}.safetensors")["predictions"]
        labels = data.tensor("eval", "labels")
        if predicted.shape == labels.shape:
            is_scored = labels >= 0
            correct = (predicted == labels)[is_scored].sum()
            return bool(correct == round(last["accuracy"] * is_scored.sum()))
    return None
