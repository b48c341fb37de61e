"""Brings a folder's bundles up to date with the job, if the run in it may go on under them."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nebula import __version__, console
from nebula.errors import InputError
from nebula.inputs import Inputs
from nebula.job import Job
from nebula.models import hub
from nebula.training import resuming, run_record, saved, staging
from nebula.training.folder import TrainingFolder, cloud_runs
from nebula.training.run_record import RunRecord
from nebula.training.saved import Saved

Plan = Mapping[str, Any]

# Keys that may change on resume and yet change what the remaining steps compute.
_SCHEDULE_KEYS = ("learning_rate", "lr_schedule", "warmup_steps", "clip_norm")
# Keys that may change between two plans of one run. The contents of files are compared apart.
_REPLANNED_KEYS = (
    *(".replicas", ".devices", ".threads", ".target", ".trust"),
    *(".source", ".revision", ".tokenizer", ".prepared", ".train", ".eval"),
)


def compile_job(
    job: Job, folder: TrainingFolder, earlier: Sequence[Path], fetch_weights: bool = False
) -> tuple[Inputs, Plan]:
    """A run that has saved nothing gives way to any job, and starts from the `earlier` one."""
    staging.finish(folder)
    _undo_stranded_move(folder)
    held = HeldRun.find(job, folder)
    carried_from = [str(path.resolve()) for path in earlier]
    if held:
        held.check_carried_from(carried_from)
    if held and held.saved.step:
        earlier = ()
    source = folder if held else training_folder(earlier)
    inputs = resuming.inputs_of(job, source) if source else Inputs(job)
    inputs.fetch_weights = fetch_weights

    record = folder.record()
    is_unchanged = record and record.inputs == inputs.digest() and not earlier
    if record and is_unchanged and staging.are_whole(folder, record):
        return inputs, read_plan(folder)

    with staging.staged(folder) as stage:
        plan = _compile(inputs, folder, stage, cloud_runs(earlier))
        record = describe(inputs, plan, carried_from, source.record_if_sound() if source else None)
        if held:
            held.check_continues(record, plan)
            if held.saved.plan_hashes - {plan["plan_hash"]} and not earlier:
                plan = _compile(inputs, folder, stage, folder.runs())
            record = replace(
                record, plan_hash=plan["plan_hash"], carried_from=held.record.carried_from
            )
        else:
            folder.metrics.unlink(missing_ok=True)
            folder.evaluations.unlink(missing_ok=True)
        resuming.complete_data(inputs.data_sets, stage.bundles)
        staging.commit(stage, record)
    return inputs, plan


def _undo_stranded_move(folder: TrainingFolder) -> None:
    """Release 0.1.0 set clouds/ aside while it carried a run over, and a kill left it there."""
    if folder.has_lost_all_runs() and (aside := folder.path / ".replaced").is_dir():
        aside.rename(folder.clouds)


def training_folder(paths: Sequence[Path]) -> TrainingFolder | None:
    return next((folder for folder in map(TrainingFolder, paths) if folder.clouds.is_dir()), None)


def _compile(
    inputs: Inputs, folder: TrainingFolder, stage: TrainingFolder, runs: Sequence[Path]
) -> Plan:
    options = [f"--out={stage.bundles}", f"--earlier-plan={folder.plan}", "--rehearsal"]
    with console.working("Carrying the run over" if runs else "Compiling"):
        inputs.compile(*options, *(f"--from={run}" for run in runs))
    return read_plan(stage)


def read_plan(folder: TrainingFolder) -> Plan:
    return json.loads(folder.plan.read_bytes())


def describe(
    inputs: Inputs, plan: Plan, carried_from: Sequence[str], earlier: RunRecord | None
) -> RunRecord:
    return RunRecord(
        job=inputs.job.settings,
        plan_hash=plan["plan_hash"],
        release=earlier.release if earlier else __version__,
        inputs=inputs.digest(),
        data=resuming.data_digest(inputs),
        model=resuming.model_digest(inputs),
        commits=hub.commits(inputs.job),
        carried_from=carried_from,
    )


@dataclass(frozen=True)
class HeldRun:
    """A run with something to lose."""

    folder: TrainingFolder
    record: RunRecord
    saved: Saved

    @classmethod
    def find(cls, job: Job, folder: TrainingFolder) -> "HeldRun | None":
        record, found = folder.record(), saved.find(job, folder.runs())
        if record and (found.has_work or folder.model.exists() or folder.has_lost_all_runs()):
            return cls(folder, record, found)
        return None

    def check_carried_from(self, carried_from: Sequence[str]) -> None:
        if carried_from and list(carried_from) != list(self.record.carried_from):
            raise InputError(
                f"{self.folder.path} holds a run already; leave out --from to go on with it, or "
                "choose a new --out folder"
            )

    def check_continues(self, record: RunRecord, plan: Plan) -> None:
        changes = run_record.changes(self.record.job, record.job)
        if record.plan_hash != self.record.plan_hash:
            self._check_same_job(record, plan, changes)
        described, done = "; ".join(changes.values()), self.saved.step
        reschedules = any(f"train.{key}" in changes for key in _SCHEDULE_KEYS)
        if done > plan["steps"] or (done == plan["steps"] and reschedules):
            raise InputError(
                f"{self.folder.path} already holds {done} steps of other settings ({described}); "
                "raise train.steps to go on, or choose another --out folder"
            )
        if changes:
            console.say(f"Since the last run: {described}.")

    def _check_same_job(self, record: RunRecord, plan: Plan, changes: Mapping[str, str]) -> None:
        """Other ranks or another compiler make another plan too, and the run moves to that."""
        # The plan's copy of the job has only the keys that a plan depends on.
        planned = run_record.changes(self.record.job, plan["job"])
        causes = [changes[k] for k in planned if k in changes and not k.endswith(_REPLANNED_KEYS)]
        if record.data != self.record.data:
            causes.append("the data has changed")
        # If the record does not say, the compiler compares the starting weights.
        if is_other_model := self.record.model not in (None, record.model):
            causes.append("the model's files have changed")
        if causes:
            advice = "choose another --out folder"
            if self.saved.step and not is_other_model:
                source = shlex.quote(str(self.folder.path))
                advice += f", and add --from {source} to go on from step {self.saved.step}"
            raise InputError(
                f"{self.folder.path} holds the run of another job ({'; '.join(causes)}); {advice}"
            )
