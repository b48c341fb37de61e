"""The planner's estimates, held to the finished program and to a run of it."""

import json
import random
import subprocess
import warnings

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn
from torch.nn import functional

import ranks
from harness import nebula, settings, tool, write_job

LAYERS, WIDTH, HEADS, WORDS, ROWS = 6, 128, 4, 2048, 8
LENGTHS = [32, 128, 512]


ESTIMATED_TOO_HIGH = {
    7: "a cut inside a feed-forward block, whose tensors recomputation needs only in part",
    9: "a checkpoint that is kept in bf16",
    **dict.fromkeys([23, 24, 36], "recomputed LoRA blocks, in which the backend fuses more"),
    39: "a checkpoint that is kept in bf16",
}
# Not strict, since the code that is generated for bf16 depends on the processor.
ESTIMATED_TOO_LOW = {13: "a cloud of two blocks in bf16, between links that adapt"}


def seeds(quick, slow):
    return [pytest.param(n, marks=[pytest.mark.soak] * (n >= quick)) for n in range(slow)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        normed, split = self.first(x), (x.shape[0], x.shape[1], HEADS, WIDTH // HEADS)
        q, k, v = (layer(normed).view(split).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second(x))))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a transformer that tags each token, and rows of each length."""
    folder = tmp_path_factory.mktemp("estimates")
    blocks = (Block() for _ in range(LAYERS))
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.ones(2, 3, dtype=torch.long),),
            folder / "model.onnx",
            input_names=["ids"],
            dynamic_axes={"ids": {0: "batch", 1: "sequence"}},
            do_constant_folding=False,
            dynamo=False,
        )
    for length in LENGTHS:
        ids = np.random.default_rng(0).integers(0, WORDS, (ROWS, length))
        save_file({"ids": ids, "labels": ids.copy()}, folder / f"{length}.safetensors")
    return folder


def plan_of(job, values=None):
    """None if it does not fit."""
    command = [tool("neb-compile"), job, "--plan", "--json", *settings(values or {})]
    result = subprocess.run(command, capture_output=True, text=True)
    if "more than its memory" in result.stderr:
        return None
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def draw_job(seed, folder, file):
    """Half of the jobs have less memory than they would like."""
    draw = random.Random(seed)
    model = {"source": folder / "model.onnx", "loss": "cross_entropy"}
    model |= {"shared_initializers": "split"} | draw.choice([{}, {"lora": {"rank": 8}}])
    train = {"steps": 2, "batch_size": ROWS, "dropout": False}
    train |= {"precision": draw.choice(["fp32", "bf16"])}
    clouds = [
        {"name": name, "threads": 1, "speed": draw.choice([1, 1, 4])}
        for name in ["home", "rented"][: draw.choice([1, 2, 2])]
    ]
    clouds[-1]["replicas"] = draw.choice([1, 1, 2])
    link = {"between": ["home", "rented"]} | draw.choice([{}, {"bandwidth": "200Mbit/s"}])
    job = write_job(
        file,
        model=model,
        data={"train": folder / f"{draw.choice(LENGTHS)}.safetensors"},
        train=train,
        plan=draw.choice([{}, {}, {"recompute": True}]),
        cloud=clouds,
        link=[link] * (len(clouds) - 1),
    )
    if draw.random() < 0.5:
        return job, {}
    wanted = plan_of(job)["clouds"]
    for share in (0.7, 0.85, 1.1):
        limits = {f"cloud.{c['name']}.memory": f"{share * c['memory_bytes']:.0f}B" for c in wanted}
        if plan_of(job, limits):
            break
    return job, limits


@pytest.mark.parametrize("seed", seeds(6, 40))
def test_the_search_knows_the_memory_of_the_compiled_program(seed, folder, tmp_path, request):
    if seed in ESTIMATED_TOO_HIGH:
        request.applymarker(pytest.mark.xfail(reason=ESTIMATED_TOO_HIGH[seed], strict=True))
    if seed in ESTIMATED_TOO_LOW:
        request.applymarker(pytest.mark.xfail(reason=ESTIMATED_TOO_LOW[seed], strict=False))
    job, limits = draw_job(seed, folder, tmp_path / "job.toml")
    command = [tool("neb-compile"), job, *settings(limits), "--out", tmp_path / "out"]
    subprocess.run(command, check=True)
    plan = json.loads((tmp_path / "out/plan.json").read_text())
    for cloud, spec in zip(plan["clouds"], plan["job"]["cloud"], strict=True):
        compiled = cloud["compiled_memory_bytes"]
        assert compiled <= (spec["memory"] or compiled)
        assert cloud["searched_memory_bytes"] == pytest.approx(compiled, rel=0.1)
        assert cloud["memory_bytes"] == pytest.approx(compiled, rel=0.1)


@pytest.mark.parametrize("recompute", [False, True])
def test_tensors_between_a_clouds_devices_are_counted(recompute, folder, tmp_path):
    job = write_job(
        tmp_path / "job.toml",
        model={"source": folder / "model.onnx", "loss": "cross_entropy"},
        data={"train": folder / "512.safetensors"},
        train={"steps": 1, "batch_size": ROWS, "micro_batches": ROWS, "dropout": False},
        plan={"recompute": recompute, "in_flight": ROWS},
        cloud=[{"name": "home", "speed": 1, "devices": 3}],
    )
    subprocess.run([tool("neb-compile"), job, "--out", tmp_path / "out"], check=True)
    (cloud,) = json.loads((tmp_path / "out/plan.json").read_text())["clouds"]
    for device in cloud["devices"]:
        compiled = device["compiled_memory_bytes"]
        assert device["searched_memory_bytes"] == pytest.approx(compiled, rel=0.1)
        assert device["memory_bytes"] == pytest.approx(compiled, rel=0.1)


@ranks.needs_mpi
@pytest.mark.parametrize("seed", seeds(2, 40))
def test_a_run_allocates_what_was_compiled(seed, folder, tmp_path):
    """How full a window gets depends on timing, except that GPipe always fills it."""
    job, limits = draw_job(seed, folder, tmp_path / "job.toml")
    for name, values in {"auto": limits, "gpipe": {"plan.schedule": "gpipe"}}.items():
        out = tmp_path / name
        nebula("train", job, *settings(values), "--out", out)
        measured = json.loads((out / "summary.json").read_text())["peak_tensor_bytes"]
        for cloud in json.loads((out / "bundles/plan.json").read_text())["clouds"]:
            excess = cloud["compiled_memory_bytes"] / measured[cloud["name"]]
            assert excess >= 1
            assert excess <= 1.15 or (name == "auto" and cloud["in_flight"] > 1)


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_no_pinned_plan_that_fits_is_much_faster(seed, folder, tmp_path):
    job, limits = draw_job(seed, folder, tmp_path / "job.toml")
    chosen = plan_of(job, limits)
    pins = [{"train.micro_batches": count} for count in (1, 2, 4, 8)]
    if "recompute" not in job.read_text():
        pins += [{"plan.recompute": value} for value in ("true", "false")]
    if len(chosen["clouds"]) > 1:
        pins += [{"plan.schedule": kind} for kind in ("blocking", "gpipe", "1f1b")]
        pins += [{"plan.in_flight": count} for count in (1, 8)]
        pins += [
            {"partition.cuts": json.dumps([f"{block}.{norm}", f"{LAYERS + 1}.weight"])}
            for block in range(1, LAYERS + 1)
            for norm in ("first", "second")
        ]
    seconds = "predicted_seconds_per_step"
    for pin in pins:
        if other := plan_of(job, limits | pin):
            assert other[seconds] > 0.95 * chosen[seconds], pin
    for other in chosen["alternatives"]:
        assert other[seconds] >= chosen[seconds] or other["drawback"], other
        assert other[seconds] > 0.95 * chosen[seconds] or "tie" not in other["drawback"], other


@pytest.mark.parametrize(
    "values", [{}, {"train.sync_every": 4, "link.0.backward": "int4"}], ids=["exact", "outer step"]
)
def test_a_data_parallel_cloud_leaves_room_for_the_exchange(values, folder, tmp_path):
    names = ["home", "rented"]
    job = write_job(
        tmp_path / "job.toml",
        model={"source": folder / "model.onnx", "loss": "cross_entropy"},
        data=[{"name": name, "cloud": name, "train": folder / "512.safetensors"} for name in names],
        train={"strategy": "data", "steps": 1, "batch_size": ROWS, "dropout": False},
        cloud=[{"name": name, "speed": 1} for name in names],
        link=[{"between": names}],
    )
    free = plan_of(job, values)["clouds"][0]
    assert free["searched_memory_bytes"] == pytest.approx(free["memory_bytes"], rel=0.1)
    tight = plan_of(job, values | {"cloud.home.memory": f"{0.88 * free['memory_bytes']:.0f}B"})
    assert [cloud["recomputes"] for cloud in tight["clouds"]] == [True, False]
