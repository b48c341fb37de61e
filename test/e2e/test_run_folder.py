"""`nebula train` in a folder that has lost something, holds others' files, or meets another job."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import losses, nebula, read_lines, settings
from nebula import cli, export
from nebula.tasks import preparation
from nebula.training import disk, results

SETTINGS = settings({"train.lr_schedule": "constant", "train.eval_every": 5})
LONGER = "--set=train.steps=45"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train(mlp_job, out, capfd):
    """Runs the command within this process, which is quicker, and returns its messages."""

    def run(*arguments, status=0, out=out):
        found = cli.main(["train", str(mlp_job), f"--out={out}", *SETTINGS, *arguments])
        messages = capfd.readouterr().err
        assert found == status, messages
        return messages

    return run


def history(out):
    return read_lines(out / "metrics.jsonl"), read_lines(out / "eval.jsonl")


def model(out):
    return (out / "model/model.onnx").read_bytes()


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


def test_a_clouds_folder_may_be_away_for_one_start(train, out, tmp_path):
    train()
    before = history(out), history(out / "clouds/home")
    (out / "clouds/rented").rename(tmp_path / "away")
    assert f"gone from {out}/clouds/rented; put them back" in train(LONGER, status=2)
    assert (history(out), history(out / "clouds/home")) == before

    assert not (out / "clouds/rented").exists()
    (tmp_path / "away").rename(out / "clouds/rented")
    assert "Resuming after step 40" in train(LONGER)
    assert history(out)[0][:40] == before[0][0]
    assert len(losses(out)) == 45


def purge(folder):
    """As a cluster does to its scratch disk."""
    for file in filter(Path.is_file, list(folder.rglob("*"))):
        file.unlink()


@pytest.mark.parametrize("lose", [shutil.rmtree, purge])
def test_a_run_whose_clouds_are_all_gone_is_not_trained_over(train, out, lose):
    train()
    before = history(out), model(out)
    lose(out / "clouds")
    assert "already holds all 40 steps" in train()
    assert "checkpoints are gone" in train(LONGER, status=2)
    assert (history(out), model(out)) == before


@pytest.mark.parametrize(("lost", "keeper"), [("rented", "home"), ("home", "rented")])
def test_a_cloud_restored_from_its_mirror_costs_no_history(train, out, lost, keeper):
    mirrored = f"--set=cloud.{lost}.mirror_to={keeper}"
    train(mirrored)
    (steps, evaluations), kept = history(out), read_lines(out / f"clouds/{keeper}/metrics.jsonl")
    shutil.rmtree(out / "clouds" / lost)
    train(mirrored, LONGER)
    assert (history(out)[0][:-5], history(out)[1][:-1]) == (steps, evaluations)
    assert read_lines(out / f"clouds/{keeper}/metrics.jsonl")[:40] == kept


def test_a_run_goes_on_though_its_earlier_losses_are_gone(train, out):
    mirrored = "--set=cloud.home.mirror_to=rented"
    train(mirrored)
    shutil.rmtree(out / "clouds/home")
    (out / "metrics.jsonl").unlink()
    train(mirrored, LONGER)
    assert [loss is not None for loss in losses(out)] == [False] * 40 + [True] * 5


def test_a_checkpoint_that_the_user_has_copied_outlasts_a_way_back(train, out):
    mirrored = "--set=cloud.rented.mirror_to=home"
    train(mirrored)
    checkpoints = out / "clouds/home/checkpoints"
    copy = shutil.copytree(checkpoints / "step-40", checkpoints / "step-40-best")
    shutil.rmtree(out / "clouds/rented")
    shutil.rmtree(out / "clouds/home/mirrors")
    assert "goes back from step 40 to 0" in train(mirrored, LONGER)
    assert (copy / "weights.safetensors").exists()


def test_a_run_without_its_record_is_advised_to_go_on_with_from(train, out, tmp_path):
    train()
    (out / "run.json").unlink()
    assert f"add --from {out}" in train(LONGER, status=2)
    train(LONGER, f"--from={out}", out=tmp_path / "next")
    assert [step["step"] for step in history(tmp_path / "next")[0]] == [41, 42, 43, 44, 45]


def test_others_files_stay(train, out):
    """Through a run that fails and gives way to another job, and through a new compilation."""

    def add(*names):
        for name in names:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_text("mine")
        return list(names)

    events = "events.out.tfevents.1700000000.laptop.123.0"
    names = add("notes.txt", events, "data/rows.csv")
    train("--set=train.learning_rate=1e38", "--set=train.weight_decay=10", status=1)
    names += add("logs/slurm-1.out", "bundles/README", "bundles/home/notes", "clouds/notes")
    names += add(f"clouds/home/{events}")
    train()
    names += add("model/README.md", "model/.git/HEAD")
    train(LONGER)
    assert [(out / name).read_text() for name in names] == ["mine"] * len(names)


def test_a_strangers_run_json_is_left_alone(train, out):
    out.mkdir()
    (out / "run.json").write_text('{"tool": "another"}')
    assert "remove" not in train(status=2)
    assert [(file.name, file.read_text()) for file in out.iterdir()] == [
        ("run.json", '{"tool": "another"}')
    ]


def test_a_new_plan_is_advised_to_go_on_with_from(train, out, tmp_path):
    train()
    other = [LONGER, "--set=link.0.forward=fp16"]
    refusal = train(*other, status=2)
    assert f"add --from {out} to go on from step 40" in refusal
    assert "link.0.forward was" in refusal
    assert not any(word in refusal for word in ("remove", "delete", "train.steps"))

    moved = tmp_path / "moved"
    train(*other, f"--from={out}", out=moved)
    assert [step["step"] for step in history(moved)[0]] == [41, 42, 43, 44, 45]
    assert "already holds all 45" in train(*other, f"--from={out}", out=moved)
    assert "a new --out" in train(f"--from={moved}", status=2)
    train(LONGER)
    assert losses(moved) == pytest.approx(losses(out)[40:], rel=0.02)


def test_changed_data_is_named_as_the_cause(train, tmp_path):
    train()
    shutil.copy(tmp_path / "eval.safetensors", tmp_path / "train.safetensors")
    assert "another job (the data has changed)" in train(LONGER, status=2)


@pytest.mark.parametrize("damaged", ["rented/weights.safetensors", "home/data/train.safetensors"])
def test_a_damaged_bundle_is_compiled_again(train, out, damaged):
    train()
    before = model(out)
    for checkpoint in out.glob("clouds/*/checkpoints/step-40"):
        shutil.rmtree(checkpoint)
    (out / "bundles" / damaged).write_bytes(b"bit rot")
    assert "Resuming after step 30" in train()
    assert model(out) == before


def test_a_run_keeps_its_data_when_the_same_files_would_be_prepared_otherwise(
    train, out, tmp_path, monkeypatch
):
    train(LONGER, out=tmp_path / "calm")
    train()
    monkeypatch.setenv("NEBULA_CACHE_DIR", str(tmp_path / "empty cache"))
    monkeypatch.setattr(preparation, "_write", lambda *_: pytest.fail("prepared the data again"))
    train(LONGER)
    assert model(out) == model(tmp_path / "calm")


def test_a_lower_rate_goes_on_after_the_weights_blew_up(train, out, tmp_path):
    often = "--set=train.checkpoint_every=1"
    train(often, "--set=train.steps=10")
    train(often, "--set=train.learning_rate=1e36", status=1)
    train(often)
    train(often, out=tmp_path / "calm")
    assert (losses(out), model(out)) == (losses(tmp_path / "calm"), model(tmp_path / "calm"))


def test_a_last_update_that_blows_up_writes_no_model(train, out):
    one = ["--set=train.steps=1", "--set=train.weight_decay=10"]
    train(*one, "--set=train.learning_rate=3e38", status=1)
    assert not (out / "model").exists()
    train(*one)
    assert json.loads((out / "summary.json").read_text())["eval"]["loss"] < 2


def test_a_finite_blow_up_in_the_last_update_needs_no_evaluation_to_show(train, out):
    wild = {"data.eval": "", "train.steps": 1, "train.warmup_steps": 0, "train.learning_rate": 1e7}
    assert "has overflowed" in train(*settings(wild), status=1)
    assert not (out / "model").exists()


def test_a_fault_in_scoring_lets_the_clouds_save(train, out, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "unreadable")

    monkeypatch.setattr(results.scores, "score", fail)
    train(*settings({"train.steps": 10**6, "train.checkpoint_every": 10**6}), status=1)
    assert len(list(out.glob("clouds/*/checkpoints/step-*"))) == 2


def test_an_export_waits_for_room(train, out, monkeypatch):
    write, failures = export.write, [OSError(errno.ENOSPC, "No space left on device")] * 2

    def write_when_freed(*arguments, **options):
        if failures:
            raise failures.pop()
        return write(*arguments, **options)

    monkeypatch.setattr(export, "write", write_when_freed)
    monkeypatch.setattr(disk, "_SECONDS_BETWEEN_TRIES", 0)
    assert train().count("waiting for room") == 1
    assert model(out)


def test_a_run_with_a_damaged_record_goes_on_with_from(train, out, tmp_path):
    train()
    (out / "run.json").write_text("")
    assert "--from" in train(LONGER, status=2)
    train(LONGER, f"--from={out}", out=tmp_path / "moved")
    assert len(losses(tmp_path / "moved")) == 5
