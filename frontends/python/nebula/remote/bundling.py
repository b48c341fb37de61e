"""Brings the bundles at home up to date with the job, and deals the saved state out among them."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nebula import console
from nebula.inputs import Inputs
from nebula.job import Job
from nebula.remote import checkpoints
from nebula.remote.site import link
from nebula.remote.state import State
from nebula.training import compiling, resuming, staging
from nebula.training.compiling import HeldRun, Plan
from nebula.training.folder import TrainingFolder, cloud_runs
from nebula.training.run_record import RunRecord

START_FOLDER = "start"
# What may differ on other machines. Any other change makes another job, as under `nebula train`.
_MOVABLE_TABLES = ("cloud", "link", "partition", "plan")
_MOVABLE_KEYS = {
    "train": ("micro_batches", "checkpoint_every"),
    "data": ("cloud", "trust", "share_with", "buckets"),
    "model": ("cloud",),
}


def inputs_of(job: Job, folder: TrainingFolder | None) -> Inputs:
    """Those of the run in `folder`, for bundles that only name their pretrained weights."""
    inputs = resuming.inputs_of(job, folder) if folder else Inputs(job)
    inputs.fetch_weights = True
    return inputs


def are_current(inputs: Inputs, folder: TrainingFolder) -> bool:
    record = folder.record()
    return bool(record and record.inputs == inputs.digest() and staging.are_whole(folder, record))


def start_step(folder: TrainingFolder) -> int:
    """That of the state which the bundles carry."""
    return max(map(checkpoints.step_of, folder.bundles.glob(f"*/{START_FOLDER}/step-*")), default=0)


def update(
    job: Job, folder: TrainingFolder, earlier: Sequence[Path], plan_in_place: str | None
) -> Plan:
    """Afterwards the bundles carry the state that is home, or have the plan `plan_in_place`, under
    which the clouds can go on by themselves. A run that has saved nothing starts from `earlier`.
    """
    record, found = folder.record(), checkpoints.at_home(job, folder)
    held = (
        HeldRun(folder, record, found) if record and (found.step or folder.model.exists()) else None
    )
    carried_from = [str(path.resolve()) for path in earlier]
    if held:
        held.check_carried_from(carried_from)
        carried_from, earlier = list(held.record.carried_from), ()
    source = folder if held else compiling.training_folder(earlier)
    inputs = inputs_of(job, source)
    is_usable = record and (record.plan_hash == plan_in_place or start_step(folder) == found.step)
    if is_usable and not earlier and are_current(inputs, folder):
        return compiling.read_plan(folder)

    runs = checkpoints.copies_in(folder) if found.step else cloud_runs(earlier)
    with staging.staged(folder) as stage:
        with console.working("Compiling"):
            inputs.compile(f"--out={stage.bundles}", *(f"--from={run}" for run in runs))
        plan = compiling.read_plan(stage)
        began = source.record_if_sound() if source else None
        record = compiling.describe(inputs, plan, carried_from, began)
        if held:
            before, after = _comparable(held.record, record)
            replace(held, record=before).check_continues(after, plan)
        resuming.complete_data(inputs.data_sets, stage.bundles)
        staging.commit(stage, record)
    return plan


def _comparable(before: RunRecord, after: RunRecord) -> tuple[RunRecord, RunRecord]:
    before, after = (replace(it, job=_without_machines(it.job)) for it in (before, after))
    # A data-parallel cloud comes and goes with its data.
    if after.job["train"]["strategy"] == "data" and _data_names(before) != _data_names(after):
        before = replace(before, data=after.data, job={**before.job, "data": after.job["data"]})
    return before, after


def _data_names(record: RunRecord) -> list[str | None]:
    tables = record.job["data"]
    return [table["name"] for table in (tables if isinstance(tables, list) else [tables])]


def _without_machines(settings: Mapping[str, Any]) -> dict[str, Any]:
    def without(value: Any, keys: Sequence[str]) -> Any:
        if isinstance(value, list):
            return [without(table, keys) for table in value]
        return {key: item for key, item in value.items() if key not in keys}

    tables = without(settings, _MOVABLE_TABLES)
    return {name: without(table, _MOVABLE_KEYS.get(name, ())) for name, table in tables.items()}


def settle_copies(folder: TrainingFolder, state: State) -> None:
    """Gives a new generation of run folders copies of its own, which hold the state that it starts
    from. The earlier ones keep their records. Each step can be repeated after a kill.
    """
    deployment = state.deployment
    if not deployment or state.copied_generation == deployment.generation:
        return
    is_ours = state.copied_generation > 0  # and not those of `nebula train`
    archive = folder.private / "earlier" / str(state.copied_generation)
    if not archive.exists():
        archive.parent.mkdir(exist_ok=True)
        folder.clouds.mkdir(exist_ok=True)
        folder.clouds.rename(archive)
    for cloud in deployment.clouds:
        for file in folder.bundle(cloud).glob(f"{START_FOLDER}/step-*/*"):
            link(file, folder.run(cloud) / "checkpoints" / file.parent.name / file.name)
    state.copied_generation, state.saved_step = deployment.generation, start_step(folder)
    state.save(folder)
    if is_ours and deployment.keep_checkpoints:
        for store in archive.glob("*/checkpoints"):
            shutil.rmtree(store)
