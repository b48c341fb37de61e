"""What the commands of the recipes with several models share: variants of a job, and timing."""

import statistics
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import recipes
from recipes import Record, Run, Settings

Tables = dict[str, Any]

TIMED_STEPS = 24
# The first steps fill the pipeline and the caches.
_WARM_UP_STEPS = 4
BRIEF: Settings = {"train.steps": TIMED_STEPS, "train.checkpoint_every": 0}


@dataclass(frozen=True)
class RunOfModel(Run):
    """A run in which `loss` is that of one of its models."""

    model: str

    @property
    def steps(self) -> list[Record]:
        return [step | {"loss": step[f"loss.{self.model}"]} for step in super().steps]


def read(job: Path) -> Tables:
    return tomllib.loads(job.read_text(encoding="utf-8"))


def write(tables: Tables, file: Path) -> Path:
    recipes.write_text(file, "".join(f"{line}\n" for line in recipes.overrides(tables)))
    return file


def in_one_cloud(tables: Tables, **cloud: object) -> Tables:
    return {
        "model": [model | {"cloud": "all"} for model in tables["model"]],
        "data": [data | {"cloud": "all", "share_with": []} for data in tables["data"]],
        "train": tables["train"],
        "cloud": [{"name": "all", **cloud}],
    }


def with_only(tables: Tables, producers: Collection[str]) -> Tables:
    """Drops the other models that feed the last, with their data, clouds and links."""
    *earlier, last = tables["model"]
    kept = [model for model in earlier if model["name"] in producers]
    clouds = {model["cloud"] for model in [*kept, last]}
    return tables | {
        "model": [*kept, last | {"from": [model["name"] for model in kept]}],
        "data": [data for data in tables["data"] if data["cloud"] in clouds],
        "cloud": [cloud for cloud in tables["cloud"] if cloud["name"] in clouds],
        "link": [link for link in tables["link"] if set(link["between"]) <= clouds],
    }


def unslowed(tables: Tables) -> Tables:
    return tables | {"link": [{"between": link["between"]} for link in tables["link"]]}


def step_seconds(run: Run) -> float:
    """The mean, not the median: steps differ in their tokens, and all runs take the same ones."""
    return statistics.fmean(step["seconds"] for step in run.steps[_WARM_UP_STEPS:])
