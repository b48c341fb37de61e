"""Real processes train on while a cloud that only streams is gone, and take it back."""

import shutil
from types import SimpleNamespace

import pytest

from bare_clouds import Run
from harness import nebula, settings, wait_until
from test_several_models import streams, write_streams  # noqa: F401


@pytest.mark.soak
@pytest.mark.usefixtures("streams")
def test_a_killed_sender_is_left_out_and_joins_again(tmp_path):
    values = {"train.steps": 10**7, "train.checkpoint_every": 50, "cloud.east.away_after": "2s"}
    nebula("compile", write_streams(tmp_path), "--out", tmp_path / "bundles", *settings(values))
    links = [("east", "hub"), ("west", "hub")]
    job = SimpleNamespace(folder=tmp_path, clouds=("east", "west", "hub"), links=links)
    with Run(job, tmp_path / "run") as run:

        def go_on(cloud, steps):
            goal = len(run.lines(cloud)) + steps
            wait_until(lambda: len(run.lines(cloud)) >= goal)

        run.start()
        go_on("east", 120)
        run.kill("east")
        wait_until(lambda: 'cloud "east" is away' in run.log("hub"))
        go_on("hub", 200)
        earlier = run.lines("hub")
        run.start("east")
        wait_until(lambda: "joins at step" in run.log("east"))
        go_on("east", 120)

    # A step that had been repeated would show another duration.
    assert run.lines("hub")[: len(earlier)] == earlier
    steps, own = run.metrics("step", "hub"), run.metrics("step", "east")
    assert steps == list(range(1, len(steps) + 1))
    assert own == sorted(set(own))
    assert own[-1] - len(own) >= 100


@pytest.mark.soak
@pytest.mark.usefixtures("streams")
def test_a_sender_whose_folder_is_missing_does_not_start_afresh(tmp_path):
    out = tmp_path / "out"
    command = ["train", write_streams(tmp_path), "--out", out, "--set=cloud.east.away_after=5min"]
    nebula(*command)
    shutil.rmtree(out / "clouds/east")
    refusal = nebula(*command, "--set=train.steps=50", status=2).stderr
    assert f"checkpoints are gone from {out}/clouds/east" in refusal
