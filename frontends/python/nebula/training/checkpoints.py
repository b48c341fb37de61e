"""Reads the checkpoints that `neb-run` leaves in each cloud's run folder."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from nebula.errors import InputError


def saved_steps(run: Path) -> set[int]:
    names = (path.name for path in run.glob("checkpoints/step-*"))
    return {int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d+)", name))}


def common_steps(runs: Sequence[Path]) -> list[int]:
    """The steps that every cloud holds, oldest first."""
    return sorted(set.intersection(*map(saved_steps, runs)))


def newest_step(runs: Sequence[Path]) -> int:
    """The step after which the clouds resume."""
    return max(common_steps(runs), default=0) if runs else 0


class _Weights(Mapping[str, NDArray[Any]]):
    """The tensors of several files, each read only when asked for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "numpy") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (OSError, SafetensorError) as failure:
                raise InputError(f"{file}: damaged ({failure}); copy it again") from failure

    def __getitem__(self, name: str) -> NDArray[Any]:
        with safe_open(self._files[name], "numpy") as tensors:
            return tensors.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class _ModelWeights(Mapping[str, NDArray[Any]]):
    def __init__(self, weights: Mapping[str, NDArray[Any]], prefix: str) -> None:
        self._weights = weights
        self._names = {n.removeprefix(prefix): n for n in weights if n.startswith(prefix)}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._weights[self._names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True)
class Checkpoint:
    """One step's trained weights, from all clouds."""

    step: int
    plan_hash: str
    weights: Mapping[str, NDArray[Any]]
    folders: Sequence[Path] = ()
    # The clouds that were away, with the step of their weights; 0 if there are none.
    behind: Mapping[str, int] = field(default_factory=dict)

    def of_model(self, name: str | None) -> Mapping[str, NDArray[Any]]:
        """The weights of one of several models, under its own names."""
        return _ModelWeights(self.weights, f"{name}/")


def join(
    runs: Sequence[Path],
    step: int | None = None,
    each_is_whole: bool = False,
    may_be_away: Collection[str] = (),
) -> Checkpoint:
    """The checkpoint at `step`, or else the newest one that all clouds hold.

    If each cloud trains the whole model, any of their runs will do, and the first is taken. A cloud
    that may be away gives its newest weights up to that step, or none.
    """
    steady = [run for run in runs if not may_be_away or _cloud_of(run) not in may_be_away] or runs
    step = _choose_step(steady, step)
    held = {run: max((s for s in saved_steps(run) if s <= step), default=0) for run in runs}
    runs = [run for run in runs if held[run]]
    folders = [run / "checkpoints" / f"step-{held[run]}" for run in runs]
    states = [_read_state(folder / "state.json") for folder in folders]
    for run, state in zip(runs, states, strict=True):
        if state["plan_hash"] != states[0]["plan_hash"]:
            raise InputError(f"{run} and {runs[0]} are runs of different jobs")
    given = dict.fromkeys(may_be_away, 0)
    given |= {state["cloud"]: held[run] for run, state in zip(runs, states, strict=True)}
    if each_is_whole:
        folders = folders[:1]
    elif absent := [cloud for cloud in states[0]["clouds"] if cloud not in given]:
        raise InputError(
            f'the weights of cloud "{absent[0]}" are missing; name its run folder as well'
        )
    weights = _Weights([folder / "weights.safetensors" for folder in folders])
    behind = {cloud: saved for cloud, saved in given.items() if saved < step}
    return Checkpoint(step, states[0]["plan_hash"], weights, folders, behind)


def _cloud_of(run: Path) -> str | None:
    try:
        return json.loads((run / "run.json").read_bytes())["cloud"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _choose_step(runs: Sequence[Path], step: int | None) -> int:
    for run in runs:
        if not saved_steps(run):
            raise InputError(f"{run} has no checkpoint; give the --out folder of a run")
    steps = common_steps(runs)
    if steps and (step is None or step in steps):
        return step or steps[-1]
    held = "; ".join(f"{run} has {', '.join(map(str, sorted(saved_steps(run))))}" for run in runs)
    wanted = "no step is" if step is None else f"step {step} is not"
    raise InputError(f"{wanted} saved in every run: {held}")


def _read_state(file: Path) -> dict[str, Any]:
    try:
        state = json.loads(file.read_bytes())
        return {key: state[key] for key in ("cloud", "clouds", "plan_hash")}
    except (OSError, ValueError, KeyError, TypeError) as failure:
        raise InputError(f"{file}: damaged ({failure}); copy it again") from failure
