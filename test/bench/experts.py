"""Times a decoder with 32 experts, two of them chosen, beside a dense one as large as those two."""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
import transformers
from safetensors.numpy import save_file

ROWS, LENGTH, STEPS = 16, 256, 6
WIDTH, EXPERT_WIDTH, VOCABULARY = 512, 256, 8192
SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    "intermediate_size": 2 * EXPERT_WIDTH,
}
CONFIGS = {
    "dense": transformers.Qwen3Config(**SIZES),
    "experts": transformers.Qwen3MoeConfig(
        **SIZES, num_experts=32, num_experts_per_tok=2, moe_intermediate_size=EXPERT_WIDTH
    ),
}
JOB = f"""
[model]
source = "./model"
task = "causal-lm"
init = "random"
[data]
train = "../rows.safetensors"
[train]
steps = {STEPS}
batch_size = {ROWS}
checkpoint_every = 0
"""
LORA = ["--set=model.lora.targets=[q_proj,k_proj,v_proj,o_proj]"]


def seconds(folder, name, options):
    out = folder / name
    subprocess.run(["nebula", "train", folder / "job.toml", *options, "--out", out], check=True)
    return json.loads((out / "summary.json").read_text())["seconds_per_step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    out = parser.parse_args().out
    for name, config in CONFIGS.items():
        config.save_pretrained(out / name / "model")
        (out / name / "job.toml").write_text(JOB)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS * STEPS, LENGTH))
    save_file({"input_ids": ids, "labels": ids.copy()}, out / "rows.safetensors")
    for kind, options in (("full", []), ("lora", LORA)):
        dense, experts = (seconds(out / name, kind, options) for name in CONFIGS)
        print(f"{kind}: dense {dense:.3f} s, experts {experts:.3f} s, {experts / dense:.2f} times")


if __name__ == "__main__":
    main()
