"""PEFT's side of large_models.py. It prints one JSON object.

Products are in float32, also under NF4, since bfloat16 is slower on a processor without it.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

from pytorch_peer import peak_memory_bytes

ROWS = 2


def load(source, weights="float32"):
    options = {}
    if weights == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
        )
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_cache=False, **options
    )


def train(arguments):
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(load(arguments.model, arguments.weights), config).train()
    if arguments.start_from_bundles:
        for file in arguments.folder.glob("bundles/*/weights.safetensors"):
            for name, factor in load_file(file).items():
                layer, _, role = name.partition(".weight.")
                getattr(
                    model.base_model.model.get_submodule(layer), role
                ).default.weight.data = factor
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, arguments.learning_rate, weight_decay=0, fused=True)
    # What loading took is not counted.
    Path("/proc/self/clear_refs").write_text("5")
    rows, losses, seconds = load_file(arguments.folder / "train.safetensors"), [], []
    for step in range(arguments.steps):
        start = time.perf_counter()
        loss = model(**{k: v[step * ROWS : (step + 1) * ROWS] for k, v in rows.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return {
        "losses": losses,
        "seconds": statistics.median(seconds[1:]),
        "memory": peak_memory_bytes(),
    }


@torch.no_grad()
def score(arguments):
    rows = load_file(arguments.folder / "eval.safetensors")
    scores = {"merged": load(arguments.folder / "model")(**rows).loss.item()}
    base = load(arguments.model)
    scores["base"] = base(**rows).loss.item()
    adapted = peft.PeftModel.from_pretrained(base, arguments.folder / "adapter")
    return scores | {"adapted": adapted(**rows).loss.item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", choices=["float32", "nf4"], default="float32")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--learning-rate", type=float, default=0)
    parser.add_argument("--start-from-bundles", action="store_true")
    parser.add_argument("--score", action="store_true")
    arguments = parser.parse_args()
    print(json.dumps(score(arguments) if arguments.score else train(arguments)))


if __name__ == "__main__":
    main()
