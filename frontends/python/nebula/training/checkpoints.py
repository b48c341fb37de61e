"""Reads the checkpoints that `neb-run` leaves in each cloud's run folder."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Checkpoint:
    """One step's trained weights, from all clouds."""

    step: int
    plan_hash: str
    weights: Mapping[str, NDArray[Any]]
    folders: Sequence[Path] = ()


def join(runs: Sequence[Path], step: int | None = None, each_is_whole: bool = False) -> Checkpoint:
    """The checkpoint at `step`, or else the newest one that all clouds hold.

    If each cloud trains the whole model, any of their runs will do, and the first is taken.
    """
    step = _choose_step(runs, step)
    folders = [run / "checkpoints" / f"step-{step}" for run in runs]
    states = [_read_state(folder / "state.json") for folder in folders]
    for run, state in zip(runs, states, strict=True):
        if state["plan_hash"] != states[0]["plan_hash"]:
            raise InputError(f"{run} and {runs[0]} are runs of different jobs")
    given = {state["cloud"] for state in states}
    if each_is_whole:
        folders = folders[:1]
    elif absent := [cloud for cloud in states[0]["clouds"] if cloud not in given]:
        raise InputError(
            f'the weights of cloud "{absent[0]}" are missing; name its run folder as well'
        )
    weights = _Weights([folder / "weights.safetensors" for folder in folders])
    return Checkpoint(step, states[0]["plan_hash"], weights, folders)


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
