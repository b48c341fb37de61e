"""Training across clouds gives PyTorch's losses and gradients."""

import functools
import itertools
import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import families
import pytorch_reference as pytorch
from families import BERT, GPT2
from harness import nebula, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder, with `model/` and `rows.safetensors`."""
    folders = {}

    def save(family):
        key = repr(family)
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp(str(family))
            family.save(folders[key])
        return folders[key]

    return save


def train(folder, model, rows, steps, clouds=2, micro_batches=2, shared=False, buckets=2):
    tables = topology(clouds)
    others = [cloud["name"] for cloud in tables["cloud"][1:]]
    job = write_job(
        folder / "job.toml",
        model=model,
        data={"train": rows, "eval": rows, "share_with": others * shared, "buckets": buckets},
        train=pytorch.TRAIN | {"steps": steps, "micro_batches": micro_batches},
        **tables,
    )
    # Exporting here fills the cache, and spares the command from importing PyTorch again.
    assert Inputs(jobs.load(job)).model.graph.is_file()
    nebula("train", job, "--out", folder / "out")
    return folder / "out"


def check_family(family, source, folder, steps, **placement):
    model = {"source": source / "model", "task": family.task}
    out = train(folder, model, source / "rows.safetensors", steps, **placement)

    reference = pytorch.train(family.build(), family.rows(), steps)
    pytorch.assert_same_steps(out, reference)
    pytorch.assert_same_gradients(pytorch.first_gradients(out), reference.first_gradients)
    for run in out.glob("clouds/*"):
        held = load_file(run / "checkpoints/step-1/weights.safetensors")
        assert any(weight.ndim == 2 and weight.size > 500 for weight in held.values()), run.name

    trained, report = families.AUTO_CLASSES[family.task].from_pretrained(
        out / "model", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    trained.config.output_router_logits = False  # An evaluation has no balancing loss.
    with torch.no_grad():
        loss = pytorch.loss_of(trained, family.rows()).item()
    reported = json.loads((out / "summary.json").read_text())["eval"]["loss"]
    np.testing.assert_allclose(reported, loss, rtol=pytorch.TOLERANCE)


def placements():
    """Every combination; CI runs a few in which each value occurs with each model."""
    quick = {
        ("bert", 1, 1, False),
        ("bert", 2, 4, False),
        ("bert", 3, 3, True),
        ("gpt2", 1, 3, False),
        ("gpt2", 2, 1, True),
        ("gpt2", 3, 4, False),
    }
    for family, *placement in itertools.product([BERT, GPT2], [1, 2, 3], [1, 3, 4], [False, True]):
        clouds, micro_batches, shared = placement
        if clouds > 1 or not shared:
            yield pytest.param(
                family,
                *placement,
                id=f"{family}-{clouds}clouds-{micro_batches}micro-{'shared' if shared else 'home'}",
                marks=[] if (family.model_type, *placement) in quick else [pytest.mark.soak],
            )


@pytest.mark.parametrize(("family", "clouds", "micro_batches", "shared"), list(placements()))
def test_placements(family, clouds, micro_batches, shared, saved, tmp_path):
    check_family(
        family,
        saved(family),
        tmp_path,
        10,
        clouds=clouds,
        micro_batches=micro_batches,
        shared=shared,
    )


@pytest.mark.parametrize(
    "family",
    [
        *families.SUPPORTED,
        *families.RELATIVES,
        *families.NEWER,
        *(pytest.param(family, marks=pytest.mark.soak) for family in families.MORE_RELATIVES),
        *(pytest.param(family, marks=pytest.mark.soak) for family in families.NEWER_RELATIVES),
    ],
    ids=str,
)
def test_families(family, saved, tmp_path):
    check_family(family, saved(family), tmp_path, 5)


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True))).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("family", [BERT, GPT2], ids=str)
def test_files_of_both_exporters(family, dynamo, saved, tmp_path):
    """The file is the user's own, with none of the metadata that Nebula's exports carry."""
    rows, model = family.rows(), family.build()
    model.config.use_cache = False
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # ONNX cannot say it.
    names = [name for name in rows if name != "labels" and not name.startswith("lengths.")]
    axes = {0: "batch", 1: "sequence"}
    export = functools.partial(torch.onnx.export, input_names=names, dynamo=dynamo)
    arguments = (Logits(model, names).eval(), tuple(rows[name][:3] for name in names))
    if dynamo:
        shapes = ((axes,) * len(names),)
        export(*arguments, tmp_path / "model.onnx", dynamic_shapes=shapes, optimize=False)
    else:
        shapes = dict.fromkeys(names, axes)
        export(*arguments, tmp_path / "model.onnx", dynamic_axes=shapes, do_constant_folding=False)

    source = {"source": "model.onnx", "task": family.task, "shared_initializers": "tie"}
    out = train(tmp_path, source, saved(family) / "rows.safetensors", 10)

    reference = pytorch.train(model, rows, 10)
    pytorch.assert_same_steps(out, reference)
    # An exporter may keep a tied weight under any of its names.
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    gradients = {
        first_names[id(model.get_parameter(name.removeprefix("model.")))]: gradient
        for name, gradient in pytorch.first_gradients(out).items()
    }
    pytorch.assert_same_gradients(gradients, reference.first_gradients)
