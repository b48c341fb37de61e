"""PEFT's LoRA, starting where a run of Nebula did."""

import peft

LLAMA_LAYERS = [f"*.{layer}_proj.*" for layer in ("q", "k", "v", "o", "gate", "up", "down")]


def with_lora(model, lora, start):
    """Nebula draws the first factor itself, so `start` holds the weights of its bundles."""
    config = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        target_modules=[pattern.strip("*.") for pattern in lora["targets"]],
        modules_to_save=[pattern.strip("*.") for pattern in lora.get("also_train", [])],
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    adapted = peft.get_peft_model(model, config).eval()
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            key = f"{name}.weight.lora_A"
            layer.lora_A["default"].weight.data = (
                start[key] if key in start else start[f"{key}_T"].T
            )
    return adapted
