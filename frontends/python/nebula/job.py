"""The job as `neb-compile --print-job` gives it: checked, with defaults filled in.

Only the keys that Python acts on have fields here.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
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
    name: str | None = None


@dataclass(frozen=True)
class Train:
    batch_size: int = 0
    seed: int = 0
    strategy: str = "pipeline"


@dataclass(frozen=True)
class Cloud:
    name: str
    device: str = "cpu"
    threads: int | None = None
    devices: int = 1
    replicas: int = 1

    @property
    def ranks(self) -> int:
        return self.devices * self.replicas


@dataclass(frozen=True)
class Link:
    between: Sequence[str]
    bandwidth: float | None = None  # bit/s each way
    rtt: float | None = None  # seconds


@dataclass(frozen=True)
class Job:
    path: Path
    model: Model
    data: Data  # the first, if there are several
    train: Train
    clouds: Sequence[Cloud] = ()
    links: Sequence[Link] = ()
    overrides: Sequence[str] = ()
    locations: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)  # every key, as printed
    data_sets: Sequence[Data] = ()  # empty unless there are several
    only_cloud: str | None = None

    @property
    def is_data_parallel(self) -> bool:
        return self.train.strategy == "data"

    def error(self, key: str, message: str) -> InputError:
        """An error placed at the line that sets `key`, such as "data.label"."""
        return InputError(f"{self.locations.get(key, self.path)}: {message}")

    def arguments(self) -> list[str]:
        """Names this job on neb-compile's command line."""
        only = [f"--cloud={self.only_cloud}"] if self.only_cloud else []
        return [*_arguments(self.path, self.overrides), *only]

    def by_data_set(self) -> list["Job"]:
        """For each data set, the job that its owner prepares and scores it with."""
        return [
            replace(
                self,
                data=data,
                data_sets=(),
                only_cloud=data.cloud,
                locations=_locating(self.locations, index),
            )
            for index, data in enumerate(self.data_sets)
        ] or [self]


def load(path: Path, overrides: Sequence[str] = ()) -> Job:
    settings = json.loads(tools.run("neb-compile", *_arguments(path, overrides), "--print-job"))
    locations = settings.pop("locations")
    tables = settings["data"] if isinstance(settings["data"], list) else [settings["data"]]
    data_sets = [_data(table) for table in tables]
    return Job(
        path=path,
        model=_section(Model, settings["model"]),
        data=data_sets[0],
        train=_section(Train, settings["train"]),
        clouds=[_section(Cloud, cloud) for cloud in settings["cloud"]],
        links=[_section(Link, link) for link in settings["link"]],
        overrides=tuple(overrides),
        locations=locations,
        settings=settings,
        data_sets=data_sets if len(data_sets) > 1 else (),
    )


def prepared_override(name: str | None, folder: Path) -> str:
    """What `--set` takes to give the data set of this name a prepared folder."""
    return f"data.{name}.prepared={json.dumps(str(folder.absolute()), ensure_ascii=False)}"


def _data(table: Mapping[str, Any]) -> Data:
    files = {split: [Path(file) for file in table[split] or ()] for split in ("train", "eval")}
    prepared = Path(table["prepared"]) if table["prepared"] else None
    return _section(Data, {**table, **files, "prepared": prepared})


def _locating(locations: Mapping[str, str], index: int) -> dict[str, str]:
    """Lets a key such as "data.label" find its line in the [[data]] at `index`."""
    prefix = f"data.{index}."
    own = {
        f"data.{key.removeprefix(prefix)}": place
        for key, place in locations.items()
        if key.startswith(prefix)
    }
    return {key: place for key, place in locations.items() if not key.startswith("data.")} | own


_Section = TypeVar("_Section", Model, Data, Train, Cloud, Link)


def _section(kind: type[_Section], values: Mapping[str, Any]) -> _Section:
    return kind(**{key.name: values[key.name] for key in fields(kind)})


def _arguments(path: Path, overrides: Sequence[str]) -> list[str]:
    name = f"./{path}" if str(path).startswith("-") else str(path)
    return [name, *(f"--set={override}" for override in overrides)]
