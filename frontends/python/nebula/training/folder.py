"""The output folder of `nebula train`: its layout, and whose it is."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nebula import __version__, cache, console
from nebula.errors import InputError
from nebula.inputs import Inputs
from nebula.training import checkpoints

_VERSION = 1
_HOLDING_CHECKPOINTS = ("checkpoints", "mirrors", "shelved")
# Keys that may change on resume and yet change what the remaining steps compute.
_SCHEDULE_KEYS = ("learning_rate", "lr_schedule", "warmup_steps", "clip_norm")
# Keys that may change between two plans of one run. The contents of files are compared apart.
_REPLANNED_KEYS = (".replicas", ".devices", ".source", ".tokenizer", ".prepared", ".train", ".eval")


@dataclass(frozen=True)
class TrainingFolder:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def evaluations(self) -> Path:
        return self.path / "eval.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def bundle(self, cloud: str) -> Path:
        return self._bundles / cloud

    def run(self, cloud: str) -> Path:
        return self.path / "clouds" / cloud

    def log(self, cloud: str) -> Path:
        return self.path / "logs" / f"{cloud}.log"

    def runs(self) -> list[Path]:
        return sorted(filter(Path.is_dir, self.path.glob("clouds/*")))

    def reopen_runs(self) -> None:
        """If some cloud's last checkpoint is gone, none may take the run to be finished."""
        for run in self.runs():
            with suppress(OSError, ValueError, KeyError, TypeError):
                steps = json.loads((run / "summary.json").read_bytes())["steps"]
                if not (run / f"checkpoints/step-{steps}/state.json").exists():
                    for other in self.runs():
                        (other / "summary.json").unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder against a second `nebula train`. An unused new one is removed again."""
        is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as failure:
            raise InputError(f"cannot make the folder {self.path}: {failure.strerror}") from None
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another `nebula train` is using {self.path}") from None
            self._check_unclaimed()
            yield
        finally:
            os.close(descriptor)
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()

    def compile(self, inputs: Inputs) -> dict[str, Any]:
        """Returns the plan. Bundles are kept if nothing changed, and replaced if the run allows."""
        earlier, digest, settings = self._read_record(), inputs.digest(), inputs.job.settings
        if earlier.get("inputs") == digest and self._plan.is_file():
            return json.loads(self._plan.read_text())

        fresh = self.path / ".bundles"
        options = [f"--out={fresh}", f"--earlier-plan={self._plan}"]
        shutil.rmtree(fresh, ignore_errors=True)
        try:
            with console.working("Compiling"):
                inputs.compile(*options)
            plan = json.loads((fresh / "plan.json").read_text())
            origin = {
                "release": __version__,
                "sources": inputs.sources_digest(),
                "data": cache.digest([data.splits for data in inputs.data_sets]),
            }
            if _has_origin(earlier, origin) and self._is_replanned(earlier, plan):
                self._check_continues({**earlier, "plan_hash": plan["plan_hash"]}, settings, plan)
                inputs.compile(*options, *(f"--from={run}" for run in self.runs()))
                self._adopt_carried_state(fresh, plan["plan_hash"])
            else:
                self._check_continues(earlier, settings, plan)
                if earlier.get("plan_hash") != plan["plan_hash"]:
                    self._remove("clouds", "logs", self.evaluations.name)
            self._remove(self._bundles.name)
            record = {"version": _VERSION, "inputs": digest, "plan_hash": plan["plan_hash"]}
            write_json(self._record, {**record, **origin, "job": settings})
            fresh.rename(self._bundles)
        finally:
            shutil.rmtree(fresh, ignore_errors=True)
        return plan

    @property
    def _bundles(self) -> Path:
        return self.path / "bundles"

    @property
    def _plan(self) -> Path:
        return self._bundles / "plan.json"

    @property
    def _record(self) -> Path:
        return self.path / "run.json"

    def _read_record(self) -> dict[str, Any]:
        if not self._record.exists():
            return {}
        with suppress(ValueError):
            record = json.loads(self._record.read_bytes())
            if isinstance(record, dict) and record.get("version") == _VERSION and "job" in record:
                return record
        raise self._not_ours(f"holds a {self._record.name} that this release did not write")

    def _check_unclaimed(self) -> None:
        if self._read_record():
            return
        folders = [self.path / name for name in ("model", "adapter", "bundles", "clouds", "logs")]
        for path in [*folders, self.metrics, self.evaluations, self.summary]:
            if path.exists():
                raise self._not_ours(f"already holds {path.name}, which training would overwrite")

    def _is_replanned(self, earlier: Mapping[str, Any], plan: Mapping[str, Any]) -> bool:
        """Whether the run has another plan only because of other ranks, or another compiler."""
        if earlier["plan_hash"] == plan["plan_hash"] or not self._plan.is_file():
            return False
        changes = _changes(json.loads(self._plan.read_text())["job"], plan["job"])
        is_same_job = all(key.endswith(_REPLANNED_KEYS) for key in changes)
        return is_same_job and checkpoints.newest_step(self.runs()) > 0

    def _adopt_carried_state(self, bundles: Path, plan_hash: str) -> None:
        """Swaps each cloud's checkpoints for its bundle's share of them, and keeps its records."""
        self._remove(".clouds", ".replaced")
        for run in self.runs():
            heir = self.path / ".clouds" / run.name
            shutil.copytree(run, heir, ignore=shutil.ignore_patterns(*_HOLDING_CHECKPOINTS))
            (bundles / run.name / "start").rename(heir / "checkpoints")
            state = json.loads((run / "run.json").read_text())
            write_json(heir / "run.json", {**state, "plan_hash": plan_hash})
        (self.path / "clouds").rename(self.path / ".replaced")
        (self.path / ".clouds").rename(self.path / "clouds")
        self._remove(".replaced")
        # The new plan's model may not replace the old one's, and is written again in any case.
        self._remove(self.summary.name, self.model.name, "adapter")

    def _check_continues(
        self, earlier: Mapping[str, Any], settings: Mapping[str, Any], plan: Mapping[str, Any]
    ) -> None:
        """A run that never saved a step has nothing to lose, and gives way to any job."""
        if not any(map(checkpoints.saved_steps, self.runs())) and not self.model.exists():
            return
        changes = _changes(earlier["job"], settings)
        described = "; ".join(changes.values()) or "the model or the data has changed"
        if earlier["plan_hash"] != plan["plan_hash"]:
            raise self._not_ours(f"holds the run of another job ({described})")
        done = checkpoints.newest_step(self.runs())
        reschedules = any(f"train.{key}" in changes for key in _SCHEDULE_KEYS)
        if done > plan["steps"] or (done == plan["steps"] and reschedules):
            raise self._not_ours(f"already holds {done} steps of other settings ({described})")
        if changes:
            console.say(f"Since the last run: {described}.")

    def _not_ours(self, reason: str) -> InputError:
        return InputError(f"{self.path} {reason}; choose another --out folder, or remove this one")

    def _remove(self, *names: str) -> None:
        for path in (self.path / name for name in names):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)


def cloud_runs(paths: Iterable[Path]) -> list[Path]:
    """Run folders as the user names them: a folder from `nebula train` stands for its clouds'."""
    return [run for path in paths for run in TrainingFolder(path).runs() or [path]]


def write_json(file: Path, value: object) -> None:
    """A reader finds the old content or the new, never a part."""
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(json.dumps(value, indent=2) + "\n")
    partial.replace(file)


def _has_origin(record: Mapping[str, Any], origin: Mapping[str, str]) -> bool:
    """Another release may export the same model otherwise. Then the compiler checks its weights."""
    key = "sources" if record.get("release") == origin["release"] else "data"
    return record.get(key) == origin[key]


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    old, new = dict(_leaves(before)), dict(_leaves(after))
    return {
        key: f"{key} was {json.dumps(old[key])} and is {json.dumps(new[key])}"
        for key in old
        if key in new and old[key] != new[key]
    }


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if key in ("cloud", "link", "data", "model") and isinstance(value, list):
            yield f"the number of {'data set' if key == 'data' else key}s", len(value)
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
