"""PyTorch's side of one of the kit's jobs. It prints each step's loss and seconds, and its memory.

A job whose model is in the kit runs in fp32, as the reference. Any other runs as people tune for
speed: in bf16 with PEFT's fp32 adapters, fused attention and fused AdamW.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from part import CONTENTS, KIT
from safetensors.torch import load_file, save_file


def nebula_name(name: str) -> str:
    name = name.removeprefix("base_model.model.")
    layer, is_adapter, factor = name.partition(".lora_")
    return f"{layer}.weight.lora_{factor[0]}" if is_adapter else name


def build(job: dict[str, Any], arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    auto = transformers.AutoModelForCausalLM
    if job["model"]:
        folder = KIT / job["model"]
        model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        batch = load_file(folder / "rows.safetensors")
    else:
        config = transformers.AutoConfig.for_model(**job["config"])
        with torch.device(arguments.device):
            model = auto.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(config.vocab_size, [job["rows"], job["tokens"]])
        batch = {"input_ids": ids, "labels": ids}
    model.config.use_cache = False
    if lora := job["lora"]:
        adapters = peft.LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear"
        )
        model = peft.get_peft_model(model, adapters)
    if lora and arguments.bundle:
        start = load_file(arguments.bundle / "weights.safetensors")
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.data = start[nebula_name(name)]
    model.to(arguments.device).train()
    return model, {name: rows.to(arguments.device) for name, rows in batch.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--device", required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--bundle", type=Path, help="has the adapters to start from")
    parser.add_argument("--gradients", type=Path, help="takes those at the weights of --at")
    parser.add_argument("--at", type=Path)
    parser.add_argument("--compile", action="store_true", help="each layer, which is quickest")
    arguments = parser.parse_args()
    job = CONTENTS["jobs"][arguments.job]
    model, batch = build(job, arguments)
    if arguments.compile:
        decoder = model.get_base_model()
        for layer in decoder.model.layers:
            layer.compile()
        decoder.loss_function = torch.compile(decoder.loss_function)
    weights = {nebula_name(n): w for n, w in model.named_parameters() if w.requires_grad}
    optimizer = torch.optim.AdamW(
        weights.values(), job["learning_rate"], weight_decay=0, fused=True
    )

    losses, seconds = [], []
    for _ in range(arguments.steps):
        start = time.perf_counter()
        with torch.autocast(arguments.device, torch.bfloat16, enabled=not job["model"]):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        # Nebula also fetches each step's loss. This waits for the update, too.
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    # As Nebula counts it: all that is in use on the card. PyTorch's cache has given nothing back.
    free, total = torch.cuda.mem_get_info() if arguments.device == "cuda" else (0, 0)
    if arguments.gradients:
        for name, values in load_file(arguments.at).items():
            weights[name].data.copy_(values)
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        save_file({name: it.grad.cpu() for name, it in weights.items()}, arguments.gradients)
    print(json.dumps({"losses": losses, "seconds": seconds, "memory": total - free}))


if __name__ == "__main__":
    main()
