"""Small ONNX models train as in PyTorch, at the corners where training systems go wrong."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import checkpoint, losses, topology
from onnx_training import VOCABULARY, Run, cross_entropy, points, sentences

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

WIDTH = 32


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, WIDTH)
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh()).tanh())


class Tagger(nn.Module):
    """Its embedding is also its head, and feeds both of the layers between."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        embedded = self.embedding(ids)
        hidden = self.last(self.middle(embedded).tanh() + embedded).tanh() * embedded
        return functional.linear(hidden, self.embedding.weight)


class WithLoss(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, inputs, labels):
        return self.loss(self.model(inputs), labels)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_each_of_nine_rows_counts_once_with_batches_of_eight(tmp_path):
    Run(tmp_path, Perceptron(), points(9)).assert_matches_pytorch()


def test_a_batch_larger_than_the_data(tmp_path):
    Run(tmp_path, Perceptron(), points(5)).assert_matches_pytorch()


def test_micro_batches_of_11_and_101_targets_divide_by_112(tmp_path):
    rows = sentences([11, 101]) | {"lengths.sequence": torch.tensor([11, 101])}
    train = {"batch_size": 2, "micro_batches": 2}
    Run(tmp_path, Tagger(), rows, train=train).assert_matches_pytorch()


def test_a_micro_batch_without_targets(tmp_path):
    train = {"batch_size": 2, "micro_batches": 2}
    Run(tmp_path, Tagger(), sentences([0, 6]), train=train).assert_matches_pytorch()


def test_no_label_at_all_is_an_error(tmp_path):
    result = Run(tmp_path, Tagger(), sentences([0, 0], width=4)).compile()
    assert result.returncode == 2
    assert "every label is -100" in result.stderr


@pytest.mark.parametrize("with_lengths", [False, True])
def test_length_128_then_129(tmp_path, with_lengths):
    splits = [sentences([128, 3]), sentences([129, 128])]
    for rows in splits if with_lengths else []:
        rows["lengths.sequence"] = (rows["labels"] >= 0).sum(1)
    train = {"batch_size": 1, "micro_batches": 1}
    Run(tmp_path, Tagger(), splits[0], evaluation=splits[1], train=train).assert_matches_pytorch()


@pytest.mark.parametrize("direct", [True, False], ids=["by its own link", "forwarded"])
def test_a_tensor_that_skips_a_stage_gets_the_sum_of_its_gradients(tmp_path, direct):
    tables = topology(3)
    route = {"clouds": ["home", "rented", "far", "home"], "cuts": ["middle", "last", ""]}
    if not direct:
        tables["link"] = [link for link in tables["link"] if link["between"] != ("home", "far")]
        route["clouds"].insert(3, "rented")
        route["cuts"].append("")
    Run(
        tmp_path, Tagger(), sentences([4, 6, 2]), partition=route, **tables
    ).assert_matches_pytorch()


def test_all_clouds_clip_by_the_whole_norm_and_a_tied_weight_counts_once(tmp_path):
    run = Run(tmp_path, Tagger(), sentences([4, 6, 2]), train={"clip_norm": 0.5})
    assert all(step["gradient_norm"] > 1 for step in run.assert_matches_pytorch())


def test_a_tied_weight_pinned_apart_trains_and_the_plan_counts_its_traffic(tmp_path):
    route = {"clouds": ["home", "rented"], "cuts": ["middle"]}
    run = Run(tmp_path, Tagger(), sentences([4, 6, 2]), partition=route)
    run.job.write_text(run.job.read_text().replace("[data]", '[data]\nshare_with = ["rented"]'))
    run.assert_matches_pytorch()
    plan = json.loads((tmp_path / "bundles/plan.json").read_text())
    # The weight goes out and its gradient comes back.
    for cloud in plan["clouds"]:
        received = {tensor["type"]: tensor["bytes"] for tensor in cloud["receives"]}
        assert received[f"F32[{VOCABULARY}, {WIDTH}]"] == 4 * VOCABULARY * WIDTH


def test_a_loss_that_is_not_a_number_names_its_step_and_spares_the_checkpoint(tmp_path):
    rows = points(24)
    rows["x"][20] = torch.inf  # Weights of both signs make NaN of this.
    train = {"checkpoint_every": 1, "eval_at_start": False}
    statuses, log = Run(tmp_path, Perceptron(), rows, train=train).start()
    assert statuses == [1, 1]
    assert "step 3" in log
    assert not checkpoint(tmp_path, 3, "weights")
    weights = checkpoint(tmp_path, 2, "weights")
    assert len(weights) == 6
    assert all(np.isfinite(weight).all() for weight in weights.values())


def test_a_score_that_is_not_a_number_at_the_start_blames_the_data(tmp_path):
    rows = points(24)
    rows["x"][20] = torch.inf
    statuses, log = Run(tmp_path, Perceptron(), rows).start()
    assert sorted(statuses) == [1, 2]
    assert "before any training" in log
    assert "learning_rate" not in log


def test_saved_on_three_clouds_and_resumed_on_two_at_a_new_rate(tmp_path):
    model, rows = Perceptron(), points(24)

    def run_of(name, steps, rate, **tables):
        (tmp_path / name).mkdir()
        train = {"optimizer": "adamw", "steps": steps, "learning_rate": rate}
        return Run(tmp_path / name, model, rows, train=train, **tables)

    before = run_of("before", 2, 0.01, partition={}, **topology(3))
    assert before.start()[0] == [0, 0, 0]
    after, folders = run_of("after", 5, 0.003), sorted(before.folder.glob("clouds/*"))
    assert '"rented" are missing' in after.compile("--from", *folders[:-1]).stderr
    assert after.start("--from", *folders)[0] == [0, 0]

    optimizer, expected = torch.optim.AdamW(model.parameters(), weight_decay=0), []
    for step, batch in enumerate((torch.arange(24).split(8) * 2)[:5]):
        optimizer.param_groups[0]["lr"] = 0.01 if step < 2 else 0.003
        loss = after.loss_of({name: tensor[batch] for name, tensor in rows.items()})
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses(after.folder / "clouds/home"), expected[2:], rtol=1e-4)

    assert (after.folder / "bundles/home/start").exists()
    assert after.compile().returncode == 0
    assert not (after.folder / "bundles/home/start").exists()


def test_mean_squared_error(tmp_path):
    rows = points(11) | {"labels": torch.randn(11, 3)}
    Run(tmp_path, Perceptron(), rows, loss="mse").assert_matches_pytorch()


@pytest.mark.parametrize(
    "loss",
    [
        cross_entropy,
        lambda logits, labels: functional.cross_entropy(logits, labels, reduction="none"),
        lambda logits, labels: (logits.sum(1) - labels).abs().mean(),
    ],
    ids=["cross-entropy", "for each row", "by plain operators"],
)
def test_the_graphs_own_loss_leaves_no_filler_rows_in(tmp_path, loss):
    model = WithLoss(Perceptron(), loss)
    Run(tmp_path, model, points(12), loss="output:y").assert_matches_pytorch()


def test_the_graphs_own_mean_weighs_micro_batches_by_their_targets(tmp_path):
    model, rows = WithLoss(Tagger(), cross_entropy), sentences([1, 9, 2])
    Run(tmp_path, model, rows, loss="output:y").assert_matches_pytorch()


@pytest.mark.parametrize(
    "train",
    [
        {"momentum": 0.9, "weight_decay": 0.1, "lr_schedule": "linear", "warmup_steps": 2},
        {"optimizer": "adamw", "betas": [0.5, 0.8], "eps": 1e-3, "weight_decay": 0.3}
        | {"learning_rate": 0.01, "lr_schedule": "cosine", "warmup_steps": 1},
    ],
    ids=["sgd", "adamw"],
)
def test_optimizers_and_schedules(tmp_path, train):
    Run(tmp_path, Perceptron(), points(20), train=train | {"steps": 6}).assert_matches_pytorch()


@pytest.mark.parametrize("frozen", [["first", "middle"], ["middle"], ["bias", "last"]], ids=str)
def test_frozen_weights_stay_and_have_no_state(tmp_path, frozen):
    model = Perceptron()
    run = Run(tmp_path, model, points(8), freeze=frozen, train={"momentum": 0.5})
    for name, weight in model.named_parameters():
        weight.requires_grad = not set(frozen) & set(name.split("."))
    run.assert_matches_pytorch()
    trained = checkpoint(tmp_path, 4, "weights")
    assert len(checkpoint(tmp_path, 4, "optimizer")) == len(trained)


@pytest.mark.parametrize(
    ("codec", "tolerance", "share_of_bytes"),
    [("fp16", 2e-3, 0.6), ("bf16", 2e-2, 0.6), ("int8", 2e-2, 0.4), ("svd(1)", 1e-3, 2.1)],
)
def test_codecs_save_bytes_and_stay_near(tmp_path, codec, tolerance, share_of_bytes):
    tables = topology(2, forward=codec, backward=codec)
    # At the usual rate this model's training is unstable, and would amplify any rounding.
    train = {"micro_batches": 2, "learning_rate": 0.005}
    run = Run(tmp_path, Tagger(), sentences([30] * 8), train=train, **tables)
    steps = run.assert_matches_pytorch(tolerance)
    uncompressed = 4 * (8 * 30 * WIDTH * 4)
    assert 0 < steps[-1]["wire_bytes"] < share_of_bytes * uncompressed
