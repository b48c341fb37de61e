"""The job as `neb-compile --print-job` gives it: checked, with defaults filled in.

Only the keys that Python acts on have fields here.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from nebula import hub_rows, tools
from nebula.declarations import DECLARATIONS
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
    quantize: str | None = None
    adapter: str | None = None
    special_tokens: Sequence[str] | None = None
    task_keys: Mapping[str, Any] = field(default_factory=dict)  # see `Job.task_key`
    # For one of several models:
    name: str | None = None
    cloud: str | None = None
    data: str | None = None  # the name of its data set
    takes_from: Sequence[str] = ()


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
    prefix: str | None = None
    mask_probability: float | None = None
    encoding: str | None = None
    source_language: str | None = None
    target_language: str | None = None
    skip_broken_rows: bool | None = None
    unlabelled: Sequence[str] | None = None
    mix: Sequence[Mapping[str, Any]] | None = None  # each `weight`, and how many `files` share it
    # With a `dataset`, the files above are the cache's copies of its splits.
    dataset: str | None = None
    subset: str | None = None
    revision: str | None = None
    task_keys: Mapping[str, Any] = field(default_factory=dict)  # see `Job.task_key`
    cloud: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Train:
    batch_size: int = 0
    seed: int = 0
    strategy: str = "pipeline"
    keep_best: str = ""
    patience: int = 0


@dataclass(frozen=True)
class Cloud:
    name: str
    has_own_memory: bool = False  # its device is a card
    threads: int | None = None
    devices: int = 1
    replicas: int = 1
    away_after: float | None = None  # seconds
    site: str | None = None
    may_be_away: bool = False  # the others go on without it under the same plan
    stated_device: str | None = None  # as `neb-run --describe-machine` takes it
    address: str | None = None
    public_key: str | None = None
    mirror_to: str | None = None
    ssh: str | None = None
    folder: str | None = None
    slurm: bool | Sequence[str] | None = None

    @property
    def ranks(self) -> int:
        return self.devices * self.replicas


@dataclass(frozen=True)
class Link:
    between: Sequence[str]
    bandwidth: float | None = None  # bit/s each way
    rtt: float | None = None  # seconds
    adapt: bool = False


@dataclass(frozen=True)
class Job:
    path: Path
    model: Model  # the last, if there are several
    data: Data  # the first, if there are several
    train: Train
    clouds: Sequence[Cloud] = ()
    links: Sequence[Link] = ()
    overrides: Sequence[str] = ()
    locations: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)  # every key, as printed
    data_sets: Sequence[Data] = ()  # empty unless there are several
    only_cloud: str | None = None
    models: Sequence[Model] = ()  # empty unless there are several
    producers: Sequence["Job"] = ()  # in a job from `by_model`, those of the models that feed it

    @property
    def is_data_parallel(self) -> bool:
        return self.train.strategy == "data"

    @property
    def may_be_away(self) -> list[str]:
        """The clouds that the others can go on without."""
        return [cloud.name for cloud in self.clouds if cloud.may_be_away]

    @property
    def patience_seconds(self) -> float:
        return float(self.settings["train"]["peer_timeout"].removesuffix("s"))

    def overridden(self, overrides: Sequence[str]) -> "Job":
        return load(self.path, [*self.overrides, *overrides]) if overrides else self

    def task_key(self, key: str) -> Any:
        """The value or the default of a key that the task declares, such as "data.stride"."""
        section, name = key.split(".")
        form = getattr(DECLARATIONS[self.model.task or ""], section)[name]
        return getattr(self, section).task_keys.get(name, form.get("default"))

    def error(self, key: str, message: str) -> InputError:
        """An error placed at the line that sets `key`, such as "data.label"."""
        return InputError(f"{self.locations.get(key, self.path)}: {message}")

    def arguments(self) -> list[str]:
        """Names this job on neb-compile's command line."""
        only = [f"--cloud={self.only_cloud}"] if self.only_cloud else []
        return [*_arguments(self.path, self.overrides), *only]

    def by_data_set(self) -> list["Job"]:
        """For each data set, the job that its owner prepares and scores it with."""
        if self.models:
            return [job for job in self.by_model() if job.model.data]
        return [self._with_data(index) for index in range(len(self.data_sets))] or [self]

    def by_model(self) -> list["Job"]:
        """A job for each model. One without data of its own has that of its first producer."""
        names = [data.name for data in self.data_sets]
        jobs: dict[str | None, Job] = {}
        for index, model in enumerate(self.models):
            producers = [jobs[name] for name in model.takes_from]
            data = model.data or producers[0].data.name
            job = self._with_data(names.index(data)) if names else self
            jobs[model.name] = replace(
                job,
                model=model,
                models=(),
                producers=producers,
                settings={**self.settings, "model": self.settings["model"][index]},
                locations=_locating(job.locations, "model", index),
            )
        return list(jobs.values()) or [self]

    def folder_of(self, model: Model) -> Path:
        """Where a trained model lies within model/."""
        return Path("" if model.name == self.model.name else model.name or "")

    def _with_data(self, index: int) -> "Job":
        data, locations = self.data_sets[index], _locating(self.locations, "data", index)
        return replace(self, data=data, data_sets=(), only_cloud=data.cloud, locations=locations)


def load(path: Path, overrides: Sequence[str] = ()) -> Job:
    settings = json.loads(tools.run("neb-compile", *_arguments(path, overrides), "--print-job"))
    locations, traits = settings.pop("locations"), settings.pop("traits")
    data_sets = [_data(table) for table in _tables(settings["data"])]
    models = [_model(table) for table in _tables(settings["model"])]
    return Job(
        path=path,
        model=models[-1],
        data=data_sets[0],
        train=_section(Train, settings["train"]),
        clouds=[_section(Cloud, cloud | traits[cloud["name"]]) for cloud in settings["cloud"]],
        links=[_section(Link, link) for link in settings["link"]],
        overrides=tuple(overrides),
        locations=locations,
        settings=settings,
        data_sets=data_sets if len(data_sets) > 1 else (),
        models=models if len(models) > 1 else (),
    )


def prepared_override(name: str | None, folder: Path) -> str:
    """What `--set` takes to give the data set of this name a prepared folder."""
    return f"data.{name}.prepared={json.dumps(str(folder.absolute()), ensure_ascii=False)}"


def _tables(value: Any) -> list[Mapping[str, Any]]:
    return value if isinstance(value, list) else [value]


def _model(table: Mapping[str, Any]) -> Model:
    keys = _task_keys(table, "model")
    return _section(Model, {**table, "takes_from": table.get("from") or (), "task_keys": keys})


def _data(table: Mapping[str, Any]) -> Data:
    def path(name: str) -> Path:
        source = [table.get(key) for key in ("dataset", "subset", "revision")]
        return hub_rows.path_of(name, *source) if source[0] else Path(name)

    files = {split: list(map(path, table[split] or ())) for split in ("train", "eval")}
    prepared = Path(table["prepared"]) if table["prepared"] else None
    keys = _task_keys(table, "data")
    return _section(Data, {**table, **files, "prepared": prepared, "task_keys": keys})


def _task_keys(table: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Those that the job gives, whichever task they belong to."""
    declared = (name for task in DECLARATIONS.values() for name in getattr(task, section))
    return {name: table[name] for name in declared if table.get(name) is not None}


def _locating(locations: Mapping[str, str], table: str, index: int) -> dict[str, str]:
    """Lets a key such as "data.label" find its line in the [[data]] at `index`."""
    prefix = f"{table}.{index}."
    own = {
        f"{table}.{key.removeprefix(prefix)}": place
        for key, place in locations.items()
        if key.startswith(prefix)
    }
    others = {key: place for key, place in locations.items() if not key.startswith(f"{table}.")}
    return others | own


_Section = TypeVar("_Section", Model, Data, Train, Cloud, Link)


def _section(kind: type[_Section], values: Mapping[str, Any]) -> _Section:
    return kind(**{key.name: values[key.name] for key in fields(kind) if key.name in values})


def _arguments(path: Path, overrides: Sequence[str]) -> list[str]:
    name = f"./{path}" if str(path).startswith("-") else str(path)
    return [name, *(f"--set={override}" for override in overrides)]
