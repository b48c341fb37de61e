"""What state.json says that each of a checkpoint's tensors is; see `Variable` in Bundle.proto."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nebula.errors import InputError

# LoRA's factors. For a weight that is stored as [inputs, outputs], both are transposed.
LORA_ROLES = ("lora_A", "lora_B")
TRANSPOSED_LORA_ROLES = ("lora_A_T", "lora_B_T")
# The low-rank split saves a weight as these three, whose product has the weight's own layout.
SPLIT_ROLES = ("svd_left", "svd_middle", "svd_right")


@dataclass(frozen=True)
class Description:
    name: str
    role: str = ""  # empty for one of the model's own weights
    of: str = ""  # the weight that it adapts or factors
    model: str = ""  # in a job of several

    def within_model(self) -> "Description":
        """With the names that the model has by itself."""
        prefix = f"{self.model}/" if self.model else ""
        return Description(self.name.removeprefix(prefix), self.role, self.of.removeprefix(prefix))


def read(state_file: Path, names: Iterable[str], several_models: bool) -> list[Description]:
    """One for each of `names`, which are those of the checkpoint's weights."""
    try:
        entries = json.loads(state_file.read_bytes()).get("tensors", [])
        stored = {
            entry["name"]: Description(
                entry["name"], *(str(entry.get(key, "")) for key in ("role", "of", "model"))
            )
            for entry in entries
        }
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as failure:
        raise InputError(f"{state_file}: is damaged; copy it again") from failure
    if not stored:
        return [from_name(name, several_models) for name in names]
    return [stored.get(name, Description(name)) for name in names]


def from_name(name: str, several_models: bool = False) -> Description:
    """Release 0.1.0 and its bundles describe nothing, and name a tensor [model/]weight[.role]."""
    model = name.partition("/")[0] if several_models else ""
    weight, _, role = name.rpartition(".")
    if weight and role in (*LORA_ROLES, *TRANSPOSED_LORA_ROLES, *SPLIT_ROLES):
        return Description(name, role, weight, model)
    return Description(name, model=model)
