"""One step's trained weights, from all clouds. `neb-run` says which folders hold them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open

from nebula import console, tools
from nebula.errors import InputError
from nebula.export import descriptions
from nebula.export.descriptions import Description
from nebula.export.trained_weights import Array
from nebula.job import Job

STATE_FILE = "state.json"
_WEIGHTS_FILE, _BEST_FILE = "weights.safetensors", "best.safetensors"


@dataclass(frozen=True)
class Share:
    """One cloud's part of a checkpoint. That of a cloud that was away is of an earlier step."""

    cloud: str
    step: int
    folder: Path
    later_steps: frozenset[int] = frozenset()  # those that lie beside it, sound or not


@dataclass(frozen=True)
class Checkpoint:
    step: int
    plan_hash: str
    shares: Sequence[Share]
    best_step: int = 0
    weights_file: str = _WEIGHTS_FILE

    def at_best(self) -> "Checkpoint":
        """The weights of an earlier best step lie beside those of this one."""
        if self.best_step in (0, self.step):
            return self
        shares = [replace(share, step=self.best_step) for share in self.shares]
        return replace(self, step=self.best_step, shares=shares, weights_file=_BEST_FILE)

    def files(self) -> list[Path]:
        return [
            share.folder / name for share in self.shares for name in (STATE_FILE, self.weights_file)
        ]

    def step_of(self, cloud: str | None) -> int:
        """0 for a cloud that gave no weights."""
        return next((share.step for share in self.shares if share.cloud == cloud), 0)

    def weights(self, model: str | None = None) -> "Weights":
        """With several models, those of one, under its own names."""
        return Weights([share.folder / self.weights_file for share in self.shares], model)


def find(job: Job, runs: Sequence[Path], step: int | None) -> Checkpoint:
    """The checkpoint at `step`, or else the newest. Its weights have not been checked yet."""
    options = [f"--may-be-away={cloud}" for cloud in job.may_be_away]
    options += ["--any-cloud"] * job.is_data_parallel + [f"--step={step}"] * (step is not None)
    found = _ask(runs, "--quick", *options)
    if found["problem"] and step and _ask(runs, "--quick", *options[:-1])["best_step"] == step:
        return find(job, runs, None).at_best()
    if found["problem"]:
        empty = [run for run in runs if not (run / "checkpoints").is_dir()]
        hint = f" ({empty[0]} has no checkpoint)" if empty and found["has_work"] else ""
        raise InputError(found["problem"] + hint)
    shares = [
        Share(it["cloud"], it["step"], Path(it["path"]), frozenset(it["later_steps"]))
        for it in found["checkpoints"]
    ]
    shares = _of_one_site(job, shares) if job.is_data_parallel else shares
    checkpoint = Checkpoint(found["step"], found["plan_hash"], shares, found["best_step"])
    if step is None:
        _check_is_newest(checkpoint, found["passed_over"])
    return checkpoint


def _of_one_site(job: Job, shares: Sequence[Share]) -> list[Share]:
    """Each data-parallel site has the whole model."""
    sites = {cloud.name: cloud.site or cloud.name for cloud in job.clouds}
    lacking: list[str] = []
    for site in (sites.get(share.cloud, share.cloud) for share in shares):
        own = [share for share in shares if sites.get(share.cloud, share.cloud) == site]
        found = {share.cloud for share in own}
        if not (lacking := [name for name in sites if sites[name] == site and name not in found]):
            return own
    raise InputError(
        f'the weights of cloud "{lacking[0]}" are missing; name its run folder as well'
    )


def _ask(runs: Sequence[Path], *options: str) -> dict[str, Any]:
    folders = [f"--find-checkpoint={run}" for run in runs]
    return json.loads(tools.run("neb-run", *folders, *options))


def _check_is_newest(checkpoint: Checkpoint, passed_over: Sequence[str]) -> None:
    """Resuming may pass over a step that all clouds saved, but who exports has asked for it."""
    current = [share for share in checkpoint.shares if share.step == checkpoint.step]
    later = {share.folder.parent: share.later_steps for share in current}
    stores = list(later)
    if step := max(frozenset.intersection(*later.values()), default=0):
        faults = (_ask([it.parent], "--any-cloud", f"--step={step}")["problem"] for it in stores)
        cause = next(filter(None, [*faults, *passed_over]), f"{stores[0]}/step-{step}: is damaged")
        raise InputError(f"{cause}; to export the last sound step, give --step {checkpoint.step}")
    if step := max(frozenset.union(*later.values()), default=0):
        behind = next(store for store in stores if step not in later[store])
        console.warn(
            f"the run has reached step {step}, which {behind} lacks, so this is the model after "
            f"step {checkpoint.step}; if that is a mirror or a copy, fetch its cloud's own folder"
        )


class Weights(Mapping[str, Array]):
    """One model's tensors in several clouds' checkpoints, each read only when asked for."""

    def __init__(self, files: Sequence[Path], model: str | None) -> None:
        self.descriptions: list[Description] = []
        self._places: dict[str, tuple[Path, str]] = {}
        for file in files:
            with safe_open(file, "numpy") as tensors:
                names = tensors.keys()
            for stored in descriptions.read(file.with_name(STATE_FILE), names, model is not None):
                if model in (None, stored.model):
                    self.descriptions.append(own := stored.within_model())
                    self._places[own.name] = file, stored.name

    def __getitem__(self, name: str) -> Array:
        file, stored_name = self._places[name]
        with safe_open(file, "numpy") as tensors:
            return tensors.get_tensor(stored_name)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
