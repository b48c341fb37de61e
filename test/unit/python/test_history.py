"""The run's metrics follow the clouds' own, wherever those go, and never change them."""

import json
import random

import pytest

from nebula.training import records
from nebula.training.folder import TrainingFolder
from nebula.training.history import History


@pytest.fixture
def folder(tmp_path):
    return TrainingFolder(tmp_path)


def write(folder, cloud, lines, name="metrics.jsonl"):
    folder.run(cloud).mkdir(parents=True, exist_ok=True)
    (folder.run(cloud) / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def step(number, loss=None, **others):
    return {"step": number, "loss": loss, "gradient_norm": None, "sent_bytes": 1, **others}


def follow(folder, *clouds, score=lambda line, cloud: line, saved_step=0):
    """Returns a function that brings the views up to date, and gives the new evaluations."""
    history = History(folder, clouds, score, {}, saved_step)

    def update():
        _, evaluations = history.poll()
        history.save()
        return evaluations

    update()
    return update


def column(file, key):
    return [line[key] for line in records.read(file)]


def test_each_models_loss_is_kept_and_a_cloud_may_lack_steps(folder):
    write(folder, "sender", [step(n, **{"loss.sender": 7, "gradient_norm": 2}) for n in (1, 3, 4)])
    write(folder, "judge", [step(n, 5, **{"loss.judge": 5}) for n in (1, 2, 3)])
    follow(folder, "sender", "judge")
    merged = records.read(folder.metrics)
    assert [(s["step"], s["loss"], s.get("loss.sender"), s["loss.judge"]) for s in merged] == [
        (1, 5, 7, 5),
        (2, 5, None, 5),
        (3, 5, 7, 5),
    ]
    assert [(s["gradient_norm"], s["wire_bytes"]) for s in merged] == [(2, 2), (None, 1), (2, 2)]


def test_evaluations_are_scored_once_and_again_if_a_cloud_replaces_them(folder):
    scored = []

    def score(line, cloud):
        scored.append(line["loss"])
        return line

    write(folder, "home", [{"step": 5, "loss": 1}, {"step": 10, "loss": 2}], "eval.jsonl")
    follow(folder, "home", score=score)
    update = follow(folder, "home", score=score)
    write(folder, "home", [{"step": 5, "loss": 1}, {"step": 10, "loss": 3}], "eval.jsonl")
    assert update() == [{"step": 10, "loss": 3}]
    assert column(folder.evaluations, "loss") == [1, 3]
    assert scored == [1, 2, 3]


def test_what_only_a_lost_cloud_knew_is_kept_as_far_as_the_run_keeps_it(folder):
    write(folder, "home", [step(n, n / 2) for n in (1, 2, 3)])
    write(folder, "home", [{"step": 2, "loss": 8}, {"step": 3, "loss": 9}], "eval.jsonl")
    write(folder, "rented", [step(n) for n in (1, 2, 3)])
    follow(folder, "home", "rented")
    write(folder, "home", [])
    write(folder, "home", [], "eval.jsonl")
    update = follow(folder, "home", "rented")
    assert column(folder.metrics, "loss") == [0.5, 1, 1.5]

    write(folder, "rented", [step(1), step(2), step(3, seconds=1), step(4)])
    write(folder, "home", [step(3, 7), step(4, 6)])
    update()
    assert column(folder.metrics, "loss") == [0.5, 1, 7, 6]
    assert column(folder.metrics, "wire_bytes") == [2] * 4
    assert column(folder.evaluations, "loss") == [8]


@pytest.mark.parametrize(("home", "rented", "saved_step"), [(0, 0, 4), (1, 0, 4), (1, 4, 0)])
def test_clouds_files_that_have_lost_their_ends_cost_no_history(folder, home, rented, saved_step):
    def keep(home, rented):
        write(folder, "home", [step(n + 1, n) for n in range(home)])
        write(folder, "rented", [step(n + 1) for n in range(rented)])

    keep(5, 5)
    follow(folder, "home", "rented")
    keep(home, rented)
    follow(folder, "home", "rented", saved_step=saved_step)
    assert column(folder.metrics, "loss") == [0, 1, 2, 3]


def test_a_damaged_view_is_derived_again(folder):
    write(folder, "home", [step(n, n) for n in (1, 2, 3)])
    follow(folder, "home")
    whole = folder.metrics.read_bytes()
    for damaged in (whole[:-5], whole.replace(b'"step": 2', b"\0\0\0"), b"[]\n" + whole):
        folder.metrics.write_bytes(damaged)
        follow(folder, "home")
        assert folder.metrics.read_bytes() == whole


@pytest.mark.parametrize("seed", range(30))
def test_views_end_as_the_clouds_files_whenever_those_are_cut_and_read(folder, seed):
    draw = random.Random(seed)
    lines = {"home": [], "rented": []}
    update = follow(folder, *lines)

    def publish(cloud):
        write(folder, cloud, lines[cloud])
        write(folder, cloud, lines[cloud][2::3] if cloud == "home" else [], "eval.jsonl")
        if draw.random() < 0.4:
            update()

    for _ in range(6):
        start = draw.randint(0, min(map(len, lines.values())))
        for cloud in draw.sample(list(lines), 2):
            del lines[cloud][start:]
            publish(cloud)
        for number in range(start + 1, start + draw.randint(2, 9)):
            for cloud in draw.sample(list(lines), 2):
                loss = draw.random() if cloud == "home" else None
                lines[cloud].append(step(number, loss, seconds=draw.random()))
                publish(cloud)
        if draw.random() < 0.5:
            update = follow(folder, *lines)
    update()
    pairs = zip(*lines.values(), strict=True)
    assert records.read(folder.metrics) == [records.merge_step(pair) for pair in pairs]
    assert records.read(folder.evaluations) == lines["home"][2::3]


def test_no_step_waits_for_a_cloud_that_is_absent(folder):
    write(folder, "home", [step(n, 5) for n in (1, 2, 3)])
    write(folder, "far", [step(1)])
    write(folder, "home", [{"step": 2, "loss": 4}], "eval.jsonl")
    history = History(folder, ["home", "far"], None, {}, 0)
    assert [line["step"] for line in history.poll()[0]] == [1]
    assert [(line["step"], line["wire_bytes"]) for line in history.poll(["far"])[0]] == [
        (2, 1),
        (3, 1),
    ]
    assert not history.evaluations
