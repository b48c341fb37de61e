"""Proposes the mildest settings with which a model fits this machine, where a new job runs."""

import os

from nebula import console
from nebula.models.size import Size
from nebula.starter.job_text import Setting

USUAL_LORA = {"rank": 16, "alpha": 32}
# The rest is for activations, and for whatever else the machine runs.
_SHARE_FOR_WEIGHTS = 0.6
_TRAINED_BYTES = 16  # a weight, its gradient and AdamW's two moments
_PACKED_BYTES = {"int8": 34 / 32, "int4": 18 / 32}


def of_machine() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def settings(size: Size, memory_bytes: int, *, wants_lora: bool) -> list[Setting]:
    def beyond(need: float) -> str:
        here = console.format_bytes(memory_bytes)
        return f"{console.format_bytes(need)}, too much of this machine's {here}"

    room = _SHARE_FOR_WEIGHTS * memory_bytes
    whole, frozen = _TRAINED_BYTES * size.parameters, size.bytes_each * size.parameters
    if wants_lora:
        why = "as given"
    elif whole > room:
        why = f"training every weight would take {beyond(whole)}"
    elif size.is_large:
        why = "a large model: trains adapters"
    else:
        return []
    found = [Setting("lora", USUAL_LORA, why)]
    if frozen <= room:
        return found
    for kind, each in _PACKED_BYTES.items():
        packed = each * size.in_layers + _PACKED_BYTES["int8"] * size.in_tables
        if packed <= room or kind == "int4":
            found.append(
                Setting("quantize", kind, f"the frozen weights would take {beyond(frozen)}")
            )
            break
    if packed > room:
        console.warn(f"even in int4 the model takes {beyond(packed)}; add clouds to the job")
    return found
