"""`nebula train` in a folder that has lost a checkpoint, and what TensorBoard then shows."""

import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import losses, nebula, read_lines, settings

SETTINGS = settings({"train.lr_schedule": "constant", "train.eval_every": 5})


def test_a_damaged_newest_checkpoint_gives_way_to_an_older(mlp_job, tmp_path):
    out = tmp_path / "out"
    nebula("train", mlp_job, "--out", out, *SETTINGS)
    earlier = losses(out)
    (out / "clouds/rented/checkpoints/step-40/weights.safetensors").write_text("bit rot")
    changes = settings({"train.steps": 45, "train.learning_rate": 0.001})
    result = nebula("train", mlp_job, "--out", out, *SETTINGS, *changes)
    assert "looking for an older checkpoint" in result.stderr

    home = out / "clouds/home"
    steps, evaluations = read_lines(out / "metrics.jsonl"), read_lines(out / "eval.jsonl")
    assert [step["learning_rate"] for step in steps] == [0.02] * 30 + [0.001] * 15
    assert losses(out) == losses(home)
    assert losses(out)[:31] == earlier[:31]
    assert [(line["step"], line["loss"]) for line in evaluations] == [
        (line["step"], line["loss"]) for line in read_lines(home / "eval.jsonl")
    ]

    board = EventAccumulator(str(home), purge_orphaned_data=False).Reload()
    for group, lines, names in (
        ("train", steps, ["loss", "learning_rate", "gradient_norm"]),
        ("eval", evaluations, ["loss", "accuracy"]),
    ):
        for name in names:
            points = board.Scalars(f"{group}/{name}")
            assert [point.step for point in points] == [line["step"] for line in lines]
            assert [point.value for point in points] == pytest.approx([x[name] for x in lines])


def test_deleted_checkpoints_are_trained_again(mlp_job, tmp_path):
    out = tmp_path / "out"
    nebula("train", mlp_job, "--out", out)
    earlier = losses(out), (out / "model/model.onnx").read_bytes()
    shutil.rmtree(out / "clouds/rented/checkpoints/step-40")
    assert "Resuming after step 30" in nebula("train", mlp_job, "--out", out).stderr
    assert (losses(out), (out / "model/model.onnx").read_bytes()) == earlier
