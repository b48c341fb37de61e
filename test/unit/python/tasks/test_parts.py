"""The data of the tasks for several models, and the checkpoints of a cloud that was away."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import text_tasks
from nebula.data.tokenizer import Tokenizer
from nebula.errors import InputError
from nebula.export import checkpoint
from nebula.tasks.preparation import prepare


@pytest.fixture
def prepared(description, tmp_path):
    """Each row's text as its tokens spell it, by split."""

    def run(task, name, content, **data):
        (file := tmp_path / name).write_text(content)
        job = text_tasks.make_job(description("bert"), task, file, **data)
        manifest, hf = prepare(job, tmp_path / task), Tokenizer(job, description("bert")).hf
        (ids,) = (name for name in manifest.tensor_names if name.endswith("input_ids"))
        return {
            split: [hf.decode(row[row > 0].tolist()) for row in manifest.tensor(split, ids)]
            for split in manifest.splits
        }

    return run


def test_a_generator_splits_a_long_text(prepared):
    rows = prepared("electra-generator", "a.txt", "the film was good in paris\n", max_length=6)
    assert rows["train"] == ["[CLS] the film was good [SEP]", "[CLS] in paris [SEP]"]


def test_a_generator_takes_a_pair_as_one_row(prepared):
    rows = prepared("electra-generator", "a.tsv", "x\ty\nthe film\ta city\n", text=["x", "y"])
    assert rows["train"] == ["[CLS] the film [SEP] a city [SEP]"]


def test_both_sides_hold_out_the_same_rows(prepared):
    table = "source\ttarget\n" + "".join(f"{number}\t{number}\n" for number in range(20))
    source = prepared("abnet-encoder", "a.tsv", table, eval_fraction=0.2)
    assert len(source["eval"]) == 4
    assert prepared("abnet-decoder", "a.tsv", table, eval_fraction=0.2) == source


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.txt", "good\n\nbad\n", "a.txt:2"),
        ("a.txt", " \ngood\n", "a.txt:1"),
        ("a.tsv", "source\ttarget\ngood\tgood\nbad\t\n", "a.tsv:3"),
    ],
)
def test_a_side_may_not_skip_a_row(prepared, name, content, place):
    with pytest.raises(InputError, match=f"{place}.*empty.*pair by number"):
        prepared("abnet-decoder", name, content)


def write_run(folder, steps):
    folder.mkdir()
    state = {"version": 1, "cloud": folder.name, "clouds": ["hub", "far"], "plan_hash": "0"}
    for step in steps:
        (saved := folder / f"checkpoints/step-{step}").mkdir(parents=True)
        (saved / "state.json").write_text(json.dumps(state | {"step": step, "history": "0"}))
        save_file({f"{folder.name}/w": np.float32([step])}, saved / "weights.safetensors")
    return folder


FAR_MAY_BE_AWAY = SimpleNamespace(may_be_away=["far"], is_data_parallel=False)


@pytest.mark.parametrize(("held", "taken"), [([10, 20], 20), ([20, 40, 50], 40), ([], 0)])
def test_a_cloud_that_was_away_gives_its_newest_weights(tmp_path, held, taken):
    runs = [write_run(tmp_path / "far", held), write_run(tmp_path / "hub", [30, 40])]
    joined = checkpoint.find(FAR_MAY_BE_AWAY, runs, None)
    assert (joined.step, joined.weights("hub")["w"]) == (40, 40)
    assert dict(joined.weights("far")) == ({"w": taken} if taken else {})
    assert joined.step_of("far") == taken


def test_the_other_clouds_are_still_needed(tmp_path):
    with pytest.raises(InputError, match='cloud "hub" are missing'):
        checkpoint.find(FAR_MAY_BE_AWAY, [write_run(tmp_path / "far", [10])], None)
