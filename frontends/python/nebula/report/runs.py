"""Gathers what is known of each run: from the folder of `nebula train`, or from its clouds'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median

from nebula.errors import InputError
from nebula.report import timeline
from nebula.report.files import is_number, read_lines, read_object
from nebula.report.timeline import Timeline
from nebula.training.folder import TrainingFolder
from nebula.training.records import Record, merge_step

_PLAN_VERSION = 1
_PLAN_KEYS = ("plan_hash", "clouds", "links", "route", "predicted_seconds_per_step")
_STEP_NUMBERS = ("step", "seconds", "wire_bytes")
_NO_SCORES = ("step", "data")


@dataclass(frozen=True)
class CloudRun:
    """One folder of `neb-run`."""

    folder: Path
    identity: Record  # its run.json

    @property
    def name(self) -> str:
        return str(self.identity["cloud"])

    @cached_property
    def steps(self) -> list[Record]:
        return read_lines(self.folder / "metrics.jsonl", *_STEP_NUMBERS, "sent_bytes")

    @cached_property
    def peak_memory_bytes(self) -> int | None:
        return read_object(self.folder / "summary.json").get("peak_memory_bytes", {}).get(self.name)


@dataclass(frozen=True)
class Run:
    name: str
    steps: Sequence[Record]  # of all clouds together; never empty
    evaluations: Sequence[Record]
    clouds: Mapping[str, CloudRun]
    plan: Record  # empty if it is not at hand
    job: Record
    shares_clock: bool = False  # its clouds ran on one machine
    classes: Sequence[str] = field(default_factory=list)
    is_merged: bool = False  # it has a folder of its own, with the metrics of all clouds

    @property
    def sync_every(self) -> int:
        return int(self.plan.get("sync_every", 1))

    @cached_property
    def step_seconds(self) -> float:
        """The median; but where only some steps exchange weights, that would leave them out."""
        return (median if self.sync_every == 1 else fmean)([s["seconds"] for s in self.steps])

    @cached_property
    def step_bytes(self) -> float:
        return fmean(step["wire_bytes"] for step in self.steps)

    @cached_property
    def scores(self) -> dict[str, float]:
        """The last of each."""
        return {name: values[-1][1] for name, values in self.score_series.items()}

    @cached_property
    def score_series(self) -> dict[str, list[tuple[int, float]]]:
        series: dict[str, dict[int, float]] = {}
        for record in self.evaluations:
            data = f" on {record['data']}" if record.get("data") else ""
            for key, value in record.items():
                if key not in _NO_SCORES and is_number(value):
                    series.setdefault(key + data, {})[record["step"]] = value
        return {name: sorted(values.items()) for name, values in series.items()}

    @cached_property
    def timeline(self) -> Timeline | None:
        folders = {name: cloud.folder for name, cloud in self.clouds.items()}
        return timeline.read(folders, self.sync_every, shares_clock=self.shares_clock)

    @cached_property
    def cloud_names(self) -> list[str]:
        """All that the plan, the folders or the traces know of."""
        planned = [cloud["name"] for cloud in self.plan.get("clouds", ())]
        peers = sorted(self.timeline.peers) if self.timeline else []
        return list(dict.fromkeys([*planned, *self.clouds, *peers]))

    @cached_property
    def unrecorded(self) -> list[str]:
        """The clouds whose metrics are not in `steps`."""
        if self.is_merged or not self.clouds:
            return []
        recorded = {name for name, cloud in self.clouds.items() if cloud.steps}
        return [name for name in self.cloud_names if name not in recorded]

    @property
    def has_all_traffic(self) -> bool:
        """Either end of a link counts both of its directions."""
        return not self.unrecorded or len(self.plan.get("links", ())) == 1

    def keys(self, prefix: str) -> list[str]:
        """Those of the steps' metrics that start so."""
        return sorted({key for step in self.steps for key in step if key.startswith(prefix)})


def load(paths: Sequence[Path], plan_files: Sequence[Path]) -> list[Run]:
    """Folders of `neb-run` that trained together make one run, and a plan goes to its runs."""
    plans = {file: _read_plan(file / "plan.json" if file.is_dir() else file) for file in plan_files}
    groups: list[Path | list[CloudRun]] = []
    for path in {path.resolve(): path for path in paths}.values():
        identity = _identify(path)
        if "cloud" not in identity:
            groups.append(path)
            continue
        cloud = CloudRun(path, identity)
        fellows = (group for group in groups if isinstance(group, list) and _belongs(cloud, group))
        if group := next(fellows, None):
            group.append(cloud)
        else:
            groups.append([cloud])
    by_hash = {plan["plan_hash"]: plan for plan in plans.values()}
    runs = [_trained(g) if isinstance(g, Path) else _joined(g, by_hash) for g in groups]
    for file, plan in plans.items():
        if all(run.plan.get("plan_hash") != plan["plan_hash"] for run in runs):
            raise InputError(f"{file}: this is the plan of none of these runs")
    return _named_apart(runs)


def _identify(path: Path) -> Record:
    if not path.is_dir():
        raise InputError(f"{path}: there is no such folder")
    identity = read_object(path / "run.json")
    if "plan_hash" not in identity:
        raise InputError(f"{path}: holds no run; name an --out folder of `nebula train` or neb-run")
    return identity


def _read_plan(file: Path) -> Record:
    plan = read_object(file)
    if plan.get("version") != _PLAN_VERSION or not all(key in plan for key in _PLAN_KEYS):
        raise InputError(f"{file}: this is no plan.json that this release's `nebula compile` wrote")
    return plan


def _belongs(cloud: CloudRun, group: Sequence[CloudRun]) -> bool:
    is_same = all(cloud.identity.get(k) == group[0].identity.get(k) for k in ("plan_hash", "run"))
    return is_same and all(other.name != cloud.name for other in group)


def _trained(path: Path) -> Run:
    identities = {file.parent: read_object(file) for file in sorted(path.glob("clouds/*/run.json"))}
    clouds = [CloudRun(folder, found) for folder, found in identities.items() if "cloud" in found]
    plan = _read_plan(file) if (file := path / "bundles/plan.json").exists() else {}
    evaluations = read_lines(path / "eval.jsonl", "step")
    # Only the summary has the scores that need the exported model.
    if last := read_object(path / "summary.json").get("eval"):
        evaluations.append(last)
    manifests = map(read_object, sorted(path.glob("bundles/*/data/manifest.json")))
    return Run(
        str(path),
        _some(read_lines(path / "metrics.jsonl", *_STEP_NUMBERS), path),
        evaluations,
        _in_order(clouds, plan),
        plan,
        read_object(path / "run.json").get("job", {}),
        shares_clock=not TrainingFolder(path).remote_state.exists(),
        is_merged=True,
        classes=next((manifest.get("label_names") or [] for manifest in manifests), []),
    )


def _joined(clouds: Sequence[CloudRun], plans: Mapping[str, Record]) -> Run:
    by_step: dict[int, list[Record]] = {}
    for step in (step for cloud in clouds for step in cloud.steps):
        by_step.setdefault(step["step"], []).append({"loss": None, **step})
    steps = []
    for _, records in sorted(by_step.items()):
        steps.append(merge_step(records))
        # A cloud whose folder is missing sent something too, which its neighbours have counted.
        steps[-1]["wire_bytes"] = max(record["wire_bytes"] for record in [steps[-1], *records])
    scored = {cloud.name: read_lines(cloud.folder / "eval.jsonl", "step") for cloud in clouds}
    is_several = sum(map(bool, scored.values())) > 1
    plan = plans.get(clouds[0].identity["plan_hash"], {})
    return Run(
        " + ".join(str(cloud.folder) for cloud in clouds),
        _some(steps, clouds[0].folder),
        [{**e, "data": name if is_several else None} for name in scored for e in scored[name]],
        _in_order(clouds, plan),
        plan,
        plan.get("job", {}),
    )


def _some(steps: list[Record], path: Path) -> list[Record]:
    if not steps:
        raise InputError(f"{path}: this run has not finished a step yet")
    return steps


def _in_order(clouds: Sequence[CloudRun], plan: Record) -> dict[str, CloudRun]:
    order = {cloud["name"]: index for index, cloud in enumerate(plan.get("clouds", ()))}
    return {cloud.name: cloud for cloud in sorted(clouds, key=lambda c: order.get(c.name, 0))}


def _named_apart(runs: Sequence[Run]) -> list[Run]:
    """By their folders' own names, and by whole paths only where those are alike."""
    short = [
        Path(run.name).resolve().name
        if run.is_merged
        else " + ".join(cloud.folder.resolve().name for cloud in run.clouds.values())
        for run in runs
    ]
    return [
        replace(run, name=name) if short.count(name) == 1 else run
        for run, name in zip(runs, short, strict=True)
    ]
