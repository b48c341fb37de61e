"""A graph that mixes rows, or whose loss is no mean, gets the whole batch's loss or is refused."""

import json
import random
import subprocess

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import families
from harness import tool, write_job
from onnx_training import Run, cross_entropy, points

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

MIXES, NO_MEAN, COUNTS = "rows independently", "not one mean", "number of its rows"


class Model(nn.Module):
    """Gives `end(logits, labels)`."""

    def __init__(self, end):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.end = end

    def forward(self, x, labels=None):
        return self.end(self.last(self.middle(self.first(x).tanh()).tanh()), labels)


def each(y, labels):
    return functional.cross_entropy(y, labels, reduction="none")


def positions(y):
    return torch.arange(y.shape[0])


def in_batch_negatives(y, labels, reduction="mean"):
    scores = y @ (y + labels[:, None]).T
    return functional.cross_entropy(scores, positions(y), reduction=reduction)


def smoothed(y, labels):
    wanted = torch.full_like(y, 0.05).scatter(1, labels[:, None], 0.9)
    return -(wanted * y.log_softmax(1)).sum(1).mean()


def masked(y, labels, count):
    return (each(y, labels) * (labels > 1)).sum() / count((labels > 1).float().sum())


def stacked(y, labels):
    both = torch.cat([y, y + labels[:, None]]).tanh()
    return (both[: y.shape[0]] - both[y.shape[0] :]).square().mean()


WHOLE = {
    "in-batch negatives": (in_batch_negatives, MIXES),
    "the same for each row": (lambda y, t: in_batch_negatives(y, t, "none"), MIXES),
    "centred on the batch": (lambda y, t: cross_entropy(y - y.mean(0), t), MIXES),
    "softmax over rows": (lambda y, t: cross_entropy(y.softmax(0), t), MIXES),
    "the next row": (lambda y, t: each(y - y.roll(1, 0), t).mean(), MIXES),
    "running sum": (lambda y, t: each(y.cumsum(0), t).mean(), MIXES),
    "rows named by the data": (lambda y, t: each(y[t % 2], t).mean(), MIXES),
    "rows shifted by the data": (
        lambda y, t: y[(positions(y) + t) % y.shape[0], t].mean(),
        MIXES,
    ),
    "weighed by position": (lambda y, t: (each(y, t) * positions(y)).mean(), MIXES),
    "sum": (lambda y, t: each(y, t).sum(), NO_MEAN),
    "sum over a fixed number": (lambda y, t: each(y, t).sum() / 16, COUNTS),
    "maximum": (lambda y, t: each(y, t).max(), NO_MEAN),
    "root of a mean": (lambda y, t: each(y, t).mean().sqrt(), NO_MEAN),
    "product of means": (lambda y, t: each(y, t).mean() * y.square().mean(), NO_MEAN),
    "dice": (lambda y, t: (y[:, 0].sigmoid() * t).sum() / y.sigmoid().sum(), NO_MEAN),
    "over the largest label": (lambda y, t: each(y, t).sum() / (t.max() + 1), NO_MEAN),
    "count plus one": (lambda y, t: masked(y, t, lambda n: n + 1), NO_MEAN),
    "two counts": (lambda y, t: cross_entropy(y, t) + y.square().mean(), NO_MEAN),
    "rows inside a row": (lambda y, t: each(y / y.shape[0], t).mean(), COUNTS),
}
CUT = {
    "cross-entropy": cross_entropy,
    "for each row": each,
    "mean of means": lambda y, t: (y - t[:, None]).square().mean(0).mean(),
    "weighted means": lambda y, t: 3 * each(y, t).mean() - y.abs().mean() / 4,
    "sum over the rows": lambda y, t: each(y, t).sum() / y.shape[0],
    "likelihood": lambda y, t: functional.nll_loss(y.log_softmax(1), t),
    "picked by position": lambda y, t: -y.log_softmax(1)[positions(y), t].mean(),
    "smoothed labels": smoothed,
    "floor under the count": lambda y, t: masked(y, t, lambda n: n.clamp(min=1)),
    "guard on the count": lambda y, t: -masked(-y, t, lambda n: n + 1e-8),
    "rows last": lambda y, t: (y.T.softmax(0).square() * t).mean(),
    "stacked and parted": stacked,
}


def cases(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.soak) for name in names]


@pytest.mark.parametrize("name", cases(WHOLE, "in-batch negatives", "sum", "rows inside a row"))
def test_auto_gives_the_whole_batchs_loss_and_a_pinned_cut_is_refused(tmp_path, name):
    end, reason = WHOLE[name]
    model = Model(end)
    train = {"micro_batches": "auto", "learning_rate": 0.02}
    run = Run(tmp_path, model, points(13), evaluation=points(8), loss="output:y", train=train)
    refused = run.compile("--set=train.micro_batches=2")
    assert refused.returncode == 2
    assert reason in refused.stderr
    assert "remove train.micro_batches" in refused.stderr
    run.assert_matches_pytorch()


@pytest.mark.parametrize("name", cases(CUT, "picked by position", "floor under the count"))
def test_a_mean_over_independent_rows_is_still_cut(tmp_path, name):
    model, rows = Model(CUT[name]), points(13)
    rows["labels"][:3] = 0
    Run(tmp_path, model, rows, loss="output:y").assert_matches_pytorch()


def test_no_filler_row_enters_a_model_that_mixes_rows_under_our_loss(tmp_path):
    model = Model(lambda y, _: y - y.mean(0) / 2)
    train = {"micro_batches": "auto"}
    Run(tmp_path, model, points(13), evaluation=points(5), train=train).assert_matches_pytorch()


def plan(job, *options):
    command = [tool("neb-compile"), job, "--plan", "--json", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_fixed_batch_axis_must_hold_the_whole_batch(tmp_path):
    model, rows = Model(in_batch_negatives), points(16)
    run = Run(tmp_path, model, rows, loss="output:y", train={"micro_batches": "auto"})
    some = tuple(tensor[:4] for tensor in rows.values())
    names = {"input_names": list(rows), "output_names": ["y"]}
    torch.onnx.export(model, some, tmp_path / "model.onnx", **names, dynamo=False)
    assert "set train.batch_size = 4" in plan(run.job).stderr
    assert json.loads(plan(run.job, "--set=train.batch_size=4").stdout)["micro_batches"] == 1


def test_data_parallel_clouds_cannot_share_such_a_batch(tmp_path):
    Run(tmp_path, Model(in_batch_negatives), points(16), loss="output:y")
    clouds = ["home", "rented"]
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model.onnx", "loss": "output:y"},
        data=[{"name": name, "cloud": name, "train": "train.safetensors"} for name in clouds],
        train={"strategy": "data", "steps": 4, "batch_size": 8},
        cloud=[{"name": name, "threads": 1} for name in clouds],
        link=[{"between": clouds}],
    )
    refused = plan(job)
    assert refused.returncode == 2
    assert "raise train.sync_every" in refused.stderr
    assert plan(job, "--set=train.sync_every=2").returncode == 0


# Each keeps three axes, and most mix rows or not by where the rows have got to.
MOVES = [
    lambda x, axis: x.transpose(axis, axis - 1),
    lambda x, axis: x.reshape(x.shape[1], x.shape[2], x.shape[0]),
    lambda x, axis: x.flatten(0, 1).tanh()[None],
    lambda x, axis: x.softmax(axis),
    lambda x, axis: x.cumsum(axis),
    lambda x, axis: x.flip(axis),
    lambda x, axis: x.roll(1, axis),
    lambda x, axis: x - x.amax(axis, keepdim=True),
    lambda x, axis: x @ x.transpose(1, 2) @ x,
    lambda x, axis: torch.cat([x, x.sin()], axis).chunk(2, axis)[1],
    lambda x, axis: x * x.gather(axis, x.argmax(axis, keepdim=True)),
    lambda x, axis: x + torch.arange(x.shape[2]) / 4,
]


@pytest.mark.parametrize(
    "seeds",
    [[0, 1, 2, 4, 32, 108], pytest.param(range(200), marks=pytest.mark.soak)],
    ids=["few", "many"],
)
def test_no_random_graph_is_cut_whose_rows_depend_on_each_other(tmp_path, seeds):
    """Every axis has the size of the batch, so no size tells where the rows are."""
    accepted = []
    for seed in seeds:
        draw = random.Random(seed)
        moves = [(draw.choice(MOVES), draw.randrange(3)) for _ in range(3)]

        def end(y, labels, moves=moves):
            y = torch.cat([y, y[:, :1] * labels[:, None]], 1)
            x = y[:, :, None] * y[:, None].cos()
            for move, axis in moves:
                x = move(x, axis)
            return x.reshape(y.shape[0], -1)

        model, rows = Model(end), points(4)
        run = Run(tmp_path, model, rows, loss="output:y", train={"micro_batches": 2})
        planned = plan(run.job)
        if planned.returncode:
            assert "remove train.micro_batches" in planned.stderr, (seed, planned.stderr)
            continue
        accepted.append(seed)
        halves = [model(*half) for half in zip(*(t.chunk(2) for t in rows.values()), strict=True)]
        torch.testing.assert_close(torch.cat(halves), model(*rows.values()), msg=f"seed {seed}")
    assert accepted


class Logits(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, tensors):
        options = {"use_cache": False} if self.model.can_generate() else {}
        return self.model(**dict(zip(self.names, tensors, strict=True)), **options).logits


class TimeMajor(nn.Module):
    """PyTorch's own attention puts the rows on the second axis, and merges them with its heads."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 32), nn.Linear(8, 3)
        self.middle = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)

    def forward(self, x):
        return self.last(self.middle(self.first(x).reshape(-1, 4, 8).transpose(0, 1)).mean(0))


def test_rows_on_the_second_axis_are_still_cut(tmp_path):
    torch.manual_seed(0)
    Run(tmp_path, TimeMajor(), points(13), partition={}).assert_matches_pytorch()


LAST_TOKEN = families.Family("gpt2", "classification", {"n_positions": 32, "use_cache": False})
TRANSFORMERS = [families.BERT, LAST_TOKEN, *families.SUPPORTED[1:], *families.RELATIVES[1:]]


@pytest.mark.soak
@pytest.mark.parametrize("is_fixed", [False, True], ids=["dynamic", "fixed"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "exported"])
@pytest.mark.parametrize("family", TRANSFORMERS, ids=str)
def test_a_users_export_of_a_transformer_is_still_cut(tmp_path, family, dynamo, is_fixed):
    family.save(tmp_path)
    rows = family.rows()
    names = [name for name in rows if name.endswith(("_ids", "_mask"))]
    batch = torch.export.Dim("batch")
    axes = (
        {"dynamic_shapes": ([{0: batch} for _ in names],)}
        if dynamo
        else {"dynamic_axes": {name: {0: "batch"} for name in names}}
    )
    torch.onnx.export(
        Logits(family.build(), names).eval(),
        ([rows[name][:5] for name in names],),
        tmp_path / "model.onnx",
        input_names=names,
        dynamo=dynamo,
        **({} if is_fixed else axes),
    )
    save_file({name: rows[name] for name in [*names, "labels"]}, tmp_path / "rows.safetensors")
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "rows.safetensors"},
        train={"steps": 1, "batch_size": 10, "micro_batches": 2},
    )
    planned = plan(job)
    assert planned.returncode == 0, planned.stderr
    assert json.loads(planned.stdout)["micro_batches"] == 2
