"""LoRA trains as in PEFT, and comes back both merged and as an adapter that PEFT loads."""

import json

import numpy as np
import peft
import pytest
import torch

import families
import held_weights
import pytorch_reference as pytorch
from harness import nebula, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs
from peft_reference import LLAMA_LAYERS, with_lora

STEPS = 5


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        (families.BERT, {"targets": ["*.query.*", "*.value.*"], "also_train": ["classifier.*"]}),
        (families.GPT2, {"targets": ["*.c_attn.*", "*.c_proj.*"]}),
        pytest.param(families.LLAMA, {"targets": LLAMA_LAYERS}, marks=pytest.mark.soak),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_against_peft(family, layers, tmp_path):
    family.save(tmp_path)
    lora, out, rows = {"rank": 4, "alpha": 24, **layers}, tmp_path / "out", family.rows()
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model", "task": family.task, "lora": lora},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": STEPS},
        **topology(2),
    )
    assert Inputs(jobs.load(job)).model.graph.is_file()
    nebula("train", job, "--out", out)

    reference = with_lora(family.build(), lora, held_weights.of_bundles(out))
    pytorch.assert_same_steps(out, pytorch.train(reference, rows, STEPS))

    merged = families.AUTO_CLASSES[family.task].from_pretrained(out / "model")
    adapted = peft.PeftModel.from_pretrained(family.build(), out / "adapter")
    reported = json.loads((out / "summary.json").read_text())["eval"]["loss"]
    with torch.no_grad():
        for model in (reference, merged, adapted):
            loss = pytorch.loss_of(model, rows).item()
            np.testing.assert_allclose(loss, reported, rtol=pytorch.TOLERANCE)
        assert abs(pytorch.loss_of(family.build(), rows).item() / reported - 1) > 1e-2
