"""However long its rows, a decoder's stages hold no matrix of their length squared."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import families
from harness import topology, write_job
from nebula.cli import main

LENGTH = 1 << 15

OTHERS = [
    family
    for family in (families.GPT2, *families.RELATIVES, *families.MORE_RELATIVES)
    if family.task == "causal-lm"
]


def unless_quick(family):
    """Gemma 2 has a window, soft caps and shared keys."""
    return pytest.param(family, marks=() if family.model_type == "gemma2" else pytest.mark.soak)


@pytest.mark.filterwarnings("ignore")  # the exporter's
@pytest.mark.parametrize("family", [families.LLAMA, *map(unless_quick, OTHERS)], ids=str)
def test_the_causal_mask_is_never_built(family, tmp_path):
    positions = "n_positions" if "n_positions" in family.config else "max_position_embeddings"
    config = family.config | {"num_hidden_layers": 1, positions: LENGTH}
    replace(family, config=config).build().save_pretrained(tmp_path / "model")
    real = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH // 2]])
    ids = torch.where(real, 3, 1)
    rows = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}
    save_file(rows, tmp_path / "rows.safetensors")
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model", "task": family.task},
        data={"train": "rows.safetensors", "buckets": 1},
        train={"steps": 1, "batch_size": 2, "micro_batches": 1},
        **topology(1),
    )
    assert main(["compile", str(job), "--out", str(tmp_path / "out")]) == 0

    lines = (tmp_path / "out/home/stages.mlir").read_text().splitlines()
    attentions = [line for line in lines if "neb.attention" in line]
    assert attentions
    assert all("causal," in line for line in attentions)
    # Attention reads its bias through a broadcast, which takes no memory.
    square = "\n".join(line for line in lines if f"{LENGTH}x{LENGTH}" in line)
    assert set(re.findall(r"neb\.(\w+)", square)) <= {"broadcast", "attention", "attention_grad"}
    assert not re.search(rf"neb\.broadcast .*\(tensor<\S*{LENGTH}x{LENGTH}", square)
