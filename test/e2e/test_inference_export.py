"""Another's inference export, with folded and renamed weights, trains and goes back to its file."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import transformers
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from harness import losses, nebula, topology, write_job

HUB_NAME = "Xenova/all-MiniLM-L6-v2"
WORDS = ["good", "bad", "fine", "poor", "great", "dull", "warm", "cold"]


def embeddings(file, inputs):
    return onnxruntime.InferenceSession(file).run(None, inputs)[0]


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["in full", "lora"])
@pytest.mark.soak
def test_minilm(tmp_path, lora):
    """It has no head, so it learns to move each word's embedding towards the next word's."""
    source = hf_hub_download(HUB_NAME, "onnx/model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB_NAME)
    inputs = dict(tokenizer([f"a {word} film" for word in WORDS], return_tensors="np"))
    before = embeddings(source, inputs)
    targets = np.roll(before, 1, axis=0)
    save_file(inputs | {"labels": targets}, tmp_path / "rows.safetensors")

    job = write_job(
        tmp_path / "job.toml",
        model={"source": source, "loss": "mse", **({"lora": lora} if lora else {})},
        data={"train": "rows.safetensors", "eval": "rows.safetensors"},
        train={"steps": 10, "batch_size": 8, "learning_rate": 2e-3 if lora else 1e-4},
        **topology(2),
    )
    out = tmp_path / "out"
    assert "dropout" in nebula("train", job, "--out", out).stderr

    assert losses(out)[0] == pytest.approx(np.mean((before - targets) ** 2), rel=1e-4)
    loss = np.mean((embeddings(out / "model/model.onnx", inputs) - targets) ** 2)
    assert loss < 0.8 * losses(out)[0]
    assert json.loads((out / "summary.json").read_text())["eval"]["loss"] == pytest.approx(
        loss, 1e-3
    )

    original, trained = onnx.load(source).graph, onnx.load(out / "model/model.onnx").graph
    assert trained.node == original.node
    assert [t.name for t in trained.initializer] == [t.name for t in original.initializer]
