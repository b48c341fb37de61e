"""The low-rank split trains as a PyTorch version written by hand, and comes back as ONNX."""

import json

import numpy as np
import onnxruntime
import pytest
import torch

import families
import pytorch_reference as pytorch
from harness import nebula, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

STEPS = 4
BLOCK, RANK = 2, 6


class OutputWithoutResidual(torch.nn.Module):
    def __init__(self, output):
        super().__init__()
        self.dense, self.norm = output.dense, output.LayerNorm

    def forward(self, hidden, _residual):
        return self.norm(self.dense(hidden))


def split_bert(model):
    layer = model.bert.encoder.layer[BLOCK - 1]
    dense = layer.intermediate.dense
    left, values, right = torch.linalg.svd(dense.weight.detach().double(), full_matrices=False)
    factors = []
    for matrix in (right[:RANK], torch.diag(values[:RANK]), left[:, :RANK]):
        factors.append(torch.nn.Linear(*reversed(matrix.shape), bias=False))
        factors[-1].weight.data = matrix.float().contiguous()
    factors[-1].bias = dense.bias
    layer.intermediate.dense = torch.nn.Sequential(*factors)
    layer.output = OutputWithoutResidual(layer.output)
    return model


def job_of(family, folder, block=BLOCK):
    family.save(folder)
    split = {"block": block, "rank": RANK}
    job = write_job(
        folder / "job.toml",
        model={"source": "model", "task": family.task, "low_rank_split": split},
        data={
            "train": "rows.safetensors",
            "eval": "rows.safetensors",
            "buckets": 1,
            "share_with": ["rented"],
        },
        train=pytorch.TRAIN | {"steps": STEPS},
        **topology(2),
    )
    # Exported here, where PyTorch is loaded already.
    assert Inputs(jobs.load(job)).model.graph.is_file()
    return job


def test_against_pytorch(tmp_path):
    job, out, rows = job_of(families.BERT, tmp_path), tmp_path / "out", families.BERT.rows()
    nebula("train", job, "--out", out)

    reference = split_bert(families.BERT.build())
    pytorch.assert_same_steps(out, pytorch.train(reference, rows, STEPS))

    inputs = {name: rows[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    session = onnxruntime.InferenceSession(out / "model/model.onnx")
    (logits,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    with torch.no_grad():
        np.testing.assert_allclose(logits, reference(**inputs).logits, atol=2e-4)

    reported = json.loads((out / "summary.json").read_text())["eval"]["loss"]
    again = json.loads(nebula("eval", job, out, "--json").stdout)["loss"]
    assert again == pytest.approx(reported, rel=pytorch.TOLERANCE)


@pytest.mark.soak
def test_a_pre_norm_model_is_refused(tmp_path):
    result = nebula("plan", job_of(families.GPT2, tmp_path), status=2)
    assert "job.toml:4" in result.stderr
    assert "block 2 is pre-norm" in result.stderr
