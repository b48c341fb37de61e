"""The job as `neb-compile --print-job` gives it: checked, with defaults filled in.

Only the keys that Python acts on have fields here.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from nebula import tools
from nebula.errors import InputError


@dataclass(frozen=True)
class Model:
    source: str
    task: str | None = None
    loss: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    init: str | None = None
    lora: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Data:
    train: Sequence[Path] = ()
    eval: Sequence[Path] = ()
    eval_fraction: float | None = None
    prepared: Path | None = None
    text: Sequence[str] | None = None
    label: str | None = None
    label_names: Sequence[str] | None = None
    max_length: int | None = None
    max_target_length: int | None = None
    stride: int | None = None
    prefix: str | None = None
    mask_probability: float | None = None
    encoding: str | None = None
    cloud: str | None = None


@dataclass(frozen=True)
class Train:
    batch_size: int = 0
    seed: int = 0


@dataclass(frozen=True)
class Cloud:
    name: str


@dataclass(frozen=True)
class Link:
    between: Sequence[str]
    bandwidth: float | None = None  # bit/s each way
    rtt: float | None = None  # seconds


@dataclass(frozen=True)
class Job:
    path: Path
    model: Model
    data: Data
    train: Train
    clouds: Sequence[Cloud] = ()
    links: Sequence[Link] = ()
    overrides: Sequence[str] = ()
    locations: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)  # every key, as printed

    def error(self, key: str, message: str) -> InputError:
        """An error placed at the line that sets `key`, such as "data.label"."""
        return InputError(f"{self.locations.get(key, self.path)}: {message}")

    def arguments(self) -> list[str]:
        """Names this job on neb-compile's command line."""
        return _arguments(self.path, self.overrides)


def load(path: Path, overrides: Sequence[str] = ()) -> Job:
    settings = json.loads(tools.run("neb-compile", *_arguments(path, overrides), "--print-job"))
    locations = settings.pop("locations")
    data = settings["data"]
    files = {split: [Path(file) for file in data[split] or ()] for split in ("train", "eval")}
    prepared = Path(data["prepared"]) if data["prepared"] else None
    return Job(
        path=path,
        model=_section(Model, settings["model"]),
        data=_section(Data, {**data, **files, "prepared": prepared}),
        train=_section(Train, settings["train"]),
        clouds=[_section(Cloud, cloud) for cloud in settings["cloud"]],
        links=[_section(Link, link) for link in settings["link"]],
        overrides=tuple(overrides),
        locations=locations,
        settings=settings,
    )


_Section = TypeVar("_Section", Model, Data, Train, Cloud, Link)


def _section(kind: type[_Section], values: Mapping[str, Any]) -> _Section:
    return kind(**{key.name: values[key.name] for key in fields(kind)})


def _arguments(path: Path, overrides: Sequence[str]) -> list[str]:
    name = f"./{path}" if str(path).startswith("-") else str(path)
    return [name, *(f"--set={override}" for override in overrides)]
