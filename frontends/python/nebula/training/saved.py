"""Asks `neb-run` what the clouds of a run have saved."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nebula import tools


class Clouds(Protocol):
    @property
    def may_be_away(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class Share:
    """One cloud's part of a checkpoint."""

    cloud: str
    path: Path


@dataclass(frozen=True)
class Saved:
    step: int = 0  # the one after which the clouds resume
    has_work: bool = False  # some cloud holds a checkpoint, even if the others lack it
    plan_hashes: frozenset[str] = frozenset()  # those that the folders were last run under
    shares: Sequence[Share] = ()  # of that step
    misses: int = 0  # the evaluations since the best, if the run keeps that
    best_step: int = 0

    def is_last(self, steps: int, patience: int) -> bool:
        return self.step == steps or 0 < patience <= self.misses


def find(job: Clouds, runs: Sequence[Path]) -> Saved:
    if not runs:
        return Saved()
    options = [f"--may-be-away={cloud}" for cloud in job.may_be_away]
    folders = (run.absolute() for run in runs)
    found = json.loads(tools.run("neb-run", "--quick", *options, "--find-checkpoint", *folders))
    plan_hashes = frozenset(found["folder_plans"])
    shares = [Share(it["cloud"], Path(it["path"])) for it in found["checkpoints"]]
    return Saved(
        found["step"], found["has_work"], plan_hashes, shares, found["misses"], found["best_step"]
    )


def find_damage(run: Path, step: int) -> str | None:
    """What is wrong with the folder's own checkpoint of that step."""
    options = [f"--find-checkpoint={run}", "--any-cloud", f"--step={step}"]
    return json.loads(tools.run("neb-run", *options))["problem"]
