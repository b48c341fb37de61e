"""Data-parallel sites go on without one that is killed, and take it back."""

import copy
import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from bare_clouds import Run
from harness import nebula, read_lines, settings, wait_until
from test_data_parallel import Perceptron, write_sites

SITES, STEPS, ROWS = "abcd", 60, 4
PERIOD, DELAY = 4, 2
FRAGMENTS = {"train.sync_every": PERIOD, "train.fragments": 1, "train.sync_delay": DELAY}


def lose_and_regain(job, lost, values, *, keeps_disk=True):
    """Slow links keep the steps from running away. Returns the log of who took part."""
    folder = job.parent
    values = values | {"train.steps": STEPS, "train.batch_size": ROWS * len(SITES)}
    values |= {"train.checkpoint_every": 25, "train.learning_rate": 0.002}
    values |= {f"cloud.{site}.away_after": "3s" for site in SITES}
    nebula("compile", job, "--out", folder / "bundles", *settings(values))
    links = list(itertools.combinations(SITES, 2))
    mesh, other = SimpleNamespace(folder=folder, clouds=SITES, links=links), "b"
    with Run(mesh, folder / "runs", "--slow-links") as run:
        run.start()
        wait_until(lambda: len(run.lines(other)) >= 10)
        run.kill(lost)
        earlier = run.lines(other)
        if not keeps_disk:
            shutil.rmtree(run.folder / lost)
        wait_until(lambda: f'cloud "{lost}" is away' in run.log(other))
        wait_until(lambda: len(run.lines(other)) >= len(earlier) + 12)
        run.start(lost)
        run.expect_exit(0)
    # A step that had been repeated would show another duration.
    assert run.lines(other)[: len(earlier)] == earlier
    assert run.metrics("step", other) == list(range(1, STEPS + 1))
    files = [run.folder / site / f"checkpoints/step-{STEPS}/weights.safetensors" for site in SITES]
    assert len({file.read_bytes() for file in files}) == 1
    nebula("export", job, run.folder / lost, "--out", folder / "trained", *settings(values))
    return read_lines(run.folder / lost / "sites.jsonl"), load_file(files[0])


def summed_loss(model, site, step):
    rows = load_file(model.folder / f"{site}.safetensors")
    first = (step - 1) % (len(rows["x"]) // ROWS) * ROWS
    return model.loss_of(
        *(torch.tensor(rows[key][first : first + ROWS]) for key in ("x", "labels"))
    )


def perceptron(folder):
    model = Perceptron(folder)
    model.optimizer.param_groups[0]["lr"] = 0.002
    return model


def present_at(log, step):
    away = next((line["away"] for line in reversed(log) if line["after_step"] < step), [])
    return [site for site in SITES if site not in away]


def replay_fragments(folder, log):
    shared, local = perceptron(folder), {site: perceptron(folder) for site in SITES}
    outer = torch.optim.SGD(shared.weights.values(), lr=0.7, momentum=0.5, nesterov=True)
    moves, merges_at = {}, None
    for step in range(1, STEPS + 1):
        present = present_at(log, step)
        for site in present:
            (summed_loss(local[site], site, step) / ROWS).backward()
            local[site].update()
        if step % PERIOD == 0:
            merges_at = step if step == STEPS else min(step + DELAY, STEPS - 1)
            moves = {
                site: {n: (w - local[site].weights[n]).detach() for n, w in shared.weights.items()}
                for site in present
            }
        if step == merges_at:
            for name, weight in shared.weights.items():
                weight.grad = sum(moves[it][name] for it in present if it in moves) / len(present)
            outer.step()
            for site, name in itertools.product(present, shared.weights):
                local[site].weights[name].detach().lerp_(shared.weights[name].detach(), 0.5)
        for line in (line for line in log if line["after_step"] == step):
            for site, donor in line["copied"].items():
                local[site] = copy.deepcopy(local[donor])
                moves.pop(site, None)
    return shared


def replay_steps(folder, log):
    model = perceptron(folder)
    for step in range(1, STEPS + 1):
        present = present_at(log, step)
        (sum(summed_loss(model, site, step) for site in present) / ROWS / len(present)).backward()
        model.update()
    return model


@pytest.mark.parametrize(
    ("lost", "values", "replay"),
    [
        ("a", FRAGMENTS, replay_fragments),
        pytest.param("d", {}, replay_steps, marks=pytest.mark.soak),
    ],
    ids=["fragments", "every-step"],
)
def test_the_log_of_who_took_part_gives_the_weights(lost, values, replay, mlp_job, tmp_path):
    link = {"backward": "none", "bandwidth": "1Gbit/s", "rtt": "200ms" if values else "80ms"}
    log, weights = lose_and_regain(write_sites(mlp_job, SITES, rows=4 * 48, **link), lost, values)
    assert [(line["away"], list(line["copied"])) for line in log] == [([lost], []), ([], [lost])]
    for name, expected in replay(tmp_path, log).weights.items():
        np.testing.assert_allclose(weights[name], expected.detach(), atol=2e-4)


@pytest.mark.soak
def test_compressed_sites_agree_with_one_that_has_lost_its_disk(mlp_job):
    job = write_sites(mlp_job, SITES, backward="int4(topk(0.25))", bandwidth="1Gbit/s", rtt="200ms")
    log, _ = lose_and_regain(job, "c", FRAGMENTS, keeps_disk=False)
    assert log[-1]["copied"] == {"c": "a"}


def test_sites_need_all_links_to_go_on_by_themselves(mlp_job):
    def may_be_away(job):
        plan = nebula("plan", job, "--json", "--set=cloud.a.away_after=1min")
        return "links to all others" not in plan.stderr

    assert may_be_away(write_sites(mlp_job, "abc"))
    assert not may_be_away(write_sites(mlp_job, "abc", helpers="b"))
