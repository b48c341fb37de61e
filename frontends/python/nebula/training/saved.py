"""Asks `neb-run` what the clouds of a run have saved."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nebula import tools
from nebula.job import Job


@dataclass(frozen=True)
class Saved:
    step: int = 0  # the one after which the clouds resume
    has_work: bool = False  # some cloud holds a checkpoint, even if the others lack it
    plan_hashes: frozenset[str] = frozenset()  # those that the folders were last run under


def find(job: Job, runs: Sequence[Path]) -> Saved:
    if not runs:
        return Saved()
    options = [f"--may-be-away={cloud}" for cloud in job.may_be_away]
    folders = (run.absolute() for run in runs)
    found = json.loads(tools.run("neb-run", "--quick", *options, "--find-checkpoint", *folders))
    plan_hashes = frozenset(found["folder_plans"])
    return Saved(found["step"], found["has_work"], plan_hashes)
