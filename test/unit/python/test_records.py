"""The run's metrics follow the clouds' own, wherever those go."""

import json

from nebula.training import records


def write(file, *lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def step(number, loss=None, **others):
    return {"step": number, "loss": loss, "gradient_norm": None, "sent_bytes": 1, **others}


def test_each_models_loss_is_kept_and_a_cloud_may_lack_steps(tmp_path):
    sender, judge, out = (tmp_path / name for name in ("sender", "judge", "out"))
    write(sender, *(step(n, **{"loss.sender": 7, "gradient_norm": 2}) for n in (1, 3, 4)))
    write(judge, *(step(n, 5, **{"loss.judge": 5}) for n in (1, 2, 3)))
    merged = records.StepMerger([sender, judge], out, resumed_step=9).poll()
    assert [(s["step"], s["loss"], s.get("loss.sender"), s["loss.judge"]) for s in merged] == [
        (1, 5, 7, 5),
        (2, 5, None, 5),
        (3, 5, 7, 5),
    ]
    assert [(s["gradient_norm"], s["wire_bytes"]) for s in merged] == [(2, 2), (None, 1), (2, 2)]
    assert records.read(out) == merged


def test_steps_that_a_cloud_cuts_and_writes_again_are_replaced(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    write(source, step(1, 1), step(2, 2), step(3, 3))
    merger = records.StepMerger([source], out, resumed_step=3)
    merger.poll()
    write(source, step(1, 1), step(2, 2.25), step(3, 3.25), step(4, 4.25))
    merger.poll()
    assert [line["loss"] for line in records.read(out)] == [1, 2.25, 3.25, 4.25]


def test_evaluations_that_a_cloud_cuts_are_scored_again(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    write(source, {"step": 5, "loss": 1}, {"step": 10, "loss": 2})
    merger = records.EvaluationMerger([source], out, 10, lambda record, _: record, {})
    write(source, {"step": 5, "loss": 1}, {"step": 10, "loss": 3})
    assert merger.poll() == [{"step": 10, "loss": 3}]
    assert records.read(out) == records.read(source)


def test_a_damaged_line_is_cut_with_all_after_it(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(b'{"step": 1}\n\0\0\0\n{"step": 3}\n')
    records.cut_back(file, 3)
    assert records.read(file) == [{"step": 1}]
