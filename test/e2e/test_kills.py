"""Killed at any point and run again, `nebula train` gives the calm run's model and history."""

import os
import random
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness import TIMEOUT_SECONDS, read_lines, settings, tool
from nebula import cli
from ranks import needs_mpi

SMALL = {
    "train.steps": 4,
    "train.checkpoint_every": 2,
    "train.eval_every": 2,
    "train.lr_schedule": "constant",
    "cloud.home.speed": 1,
    "cloud.rented.speed": 1,
}
# These differ from run to run.
MEASURED = ("seconds", "wire_bytes")


@dataclass
class Scenario:
    values: dict
    finished_before: dict | None = None
    faults: dict = field(default_factory=dict)
    swept: str = "KILL_AT"
    roles: tuple = ("supervisor", "compiler", "home", "rented")


SCENARIOS = {
    "new": Scenario(SMALL),
    # The export then replaces an earlier one.
    "longer": Scenario(SMALL | {"train.steps": 6}, SMALL, roles=("supervisor",)),
    "carried": Scenario(SMALL | {"train.steps": 6, "cloud.rented.devices": 2}, SMALL),
    "stopping": Scenario(SMALL, faults={"STOP_AT_home": 10}, roles=("supervisor",)),
    "stopped": Scenario(SMALL, swept="STOP_AT", roles=("supervisor",)),
}
SWEEPS = [
    pytest.param(name, role, marks=needs_mpi if name == "carried" else ())
    for name, scenario in SCENARIOS.items()
    for role in scenario.roles
]


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "kill_points.so"
    source = Path(__file__).with_name("kill_points.c")
    subprocess.run(["clang-22", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


class Sweep:
    def __init__(self, scenario, role, job, preload, monkeypatch):
        self.scenario, self.role, self.job, self.preload = scenario, role, job, preload
        self.root, self.start = job.parent / "trial", job.parent / "start"
        self.out, self.counts = self.root / "out", job.parent / "counts"
        monkeypatch.setenv("NEBULA_CACHE_DIR", str(self.root / "cache"))
        self.root.mkdir()
        if scenario.finished_before:
            assert cli.main(self.arguments(scenario.finished_before)) == 0
            (self.out / "model/README.md").write_text("The user's own.")
        self.root.rename(self.start)

        assert self.run_with({}).returncode == 0
        self.calm = self.outcome()
        if scenario.faults:
            assert self.run_with(scenario.faults).returncode == 75
        self.points = range(1, self.count() + 1)

    def count(self):
        return (self.counts / self.role).stat().st_size

    def arguments(self, values):
        return ["train", str(self.job), f"--out={self.out}", *settings(values)]

    def run_with(self, faults):
        for folder in (self.root, self.counts):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)
        shutil.copytree(self.start, self.root)
        self.counts.mkdir()
        variables = {"POINTS_ROOT": self.root, "POINTS_COUNTS": self.counts, **faults}
        variables["LD_PRELOAD"] = self.preload
        return subprocess.run(
            [tool("nebula"), *self.arguments(self.scenario.values)],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )

    def outcome(self):
        steps = read_lines(self.out / "metrics.jsonl")
        return {
            "model": {file.name: file.read_bytes() for file in (self.out / "model").iterdir()},
            "steps": [{k: v for k, v in step.items() if k not in MEASURED} for step in steps],
            "evaluations": read_lines(self.out / "eval.jsonl"),
            "entries": sorted(path.name for path in self.out.iterdir()),
        }

    def check(self, points):
        """Returns how many were reached. The count of messages varies, so the last may not be."""
        reached, fault = 0, f"{self.scenario.swept}_{self.role}"
        for number in points:
            first = self.run_with(self.scenario.faults | {fault: number})
            place = f"{fault}={number}:\n{first.stderr}"
            assert first.returncode in (0, 75, -signal.SIGKILL), place
            assert "Traceback" not in first.stderr, place
            reached += self.count() >= number
            assert cli.main(self.arguments(self.scenario.values)) == 0, place
            assert self.outcome() == self.calm, place
        return reached


@pytest.mark.parametrize(
    ("name", "role"), [("new", "supervisor"), pytest.param("carried", "home", marks=needs_mpi)]
)
def test_some_points(name, role, mlp_job, preload, monkeypatch):
    sweep = Sweep(SCENARIOS[name], role, mlp_job, preload, monkeypatch)
    assert sweep.check(random.Random(1).sample(sweep.points, 2)) == 2


@pytest.mark.soak
@pytest.mark.parametrize(("name", "role"), SWEEPS)
def test_every_point(name, role, mlp_job, preload, monkeypatch):
    sweep = Sweep(SCENARIOS[name], role, mlp_job, preload, monkeypatch)
    reached = sweep.check(sweep.points)
    print(f"{name}, {role}: {reached} of {len(sweep.points)} points")
    assert reached > 0.8 * len(sweep.points)
