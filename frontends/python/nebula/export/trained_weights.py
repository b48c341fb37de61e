"""A checkpoint's tensors, seen as changes to the weights of the model that the run began with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.errors import InputError, NebulaError
from nebula.job import Job

Array = NDArray[Any]

# LoRA's factors are saved as <weight>.lora_A and <weight>.lora_B. For a weight that is stored as
# [inputs, outputs], both are transposed and their names end in _T.
_FACTOR_SUFFIXES = ("lora_A", "lora_B", "lora_A_T", "lora_B_T")
# The low-rank split saves a weight as these three, whose product has the weight's own layout.
_SPLIT_SUFFIXES = (".svd_left", ".svd_middle", ".svd_right")


class TrainedWeights:
    def __init__(self, job: Job, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors
        parts = [name.rpartition(".") for name in tensors]
        factors = {"".join(part): part[0] for part in parts if part[2] in _FACTOR_SUFFIXES}
        # Without LoRA in the job, such names are the model's own.
        factors = factors if job.model.lora else {}
        self._scale = job.model.lora["alpha"] / job.model.lora["rank"] if job.model.lora else 0.0
        self.adapted = set(factors.values())
        self.split = _split_weight(job, tensors)
        self.replaced = set(tensors) - factors.keys() - self.split_factors().keys()

    def __contains__(self, name: str) -> bool:
        return name in self.replaced or name in self.adapted

    def check_names(self, names: Iterable[str]) -> None:
        """Refuses a model that lacks any of the trained weights."""
        trained = self.replaced | self.adapted | ({self.split} if self.split else set())
        if absent := sorted(trained - set(names)):
            raise _mismatch(f"trained {absent[0]}, but the job's model has no such weight")

    def value(self, name: str, shape: Sequence[int], original: Callable[[], Array]) -> Array:
        """The weight after training, with LoRA's product merged in."""
        if name in self.replaced:
            values = _of_shape(name, self._tensors[name], shape)
        else:
            down, up = self.factors(name)
            with np.errstate(all="ignore"):
                change = self._scale * (up @ down)
                change = change.T if self.is_transposed(name) else change
                values = original() + _of_shape(name, change, shape)
        # A bias may forbid a token by minus infinity from the start.
        if (odd := ~np.isfinite(values)).any() and (values[odd] != original()[odd]).any():
            raise _diverged(name)
        return values

    def is_transposed(self, name: str) -> bool:
        return f"{name}.lora_A_T" in self._tensors

    def factors(self, name: str) -> tuple[Array, Array]:
        """As PEFT has them: A [rank, inputs] and B [outputs, rank]."""
        if self.is_transposed(name):
            return self._tensors[f"{name}.lora_A_T"].T, self._tensors[f"{name}.lora_B_T"].T
        return self._tensors[f"{name}.lora_A"], self._tensors[f"{name}.lora_B"]

    def split_factors(self) -> dict[str, Array]:
        """What the low-rank split put in place of the weight `split`, in order."""
        names = [self.split + suffix for suffix in _SPLIT_SUFFIXES] if self.split else []
        factors = {name: self._tensors[name] for name in names}
        if odd := [name for name in names if not np.isfinite(factors[name]).all()]:
            raise _diverged(odd[0])
        return factors


def _split_weight(job: Job, names: Iterable[str]) -> str | None:
    if not job.settings.get("model", {}).get("low_rank_split"):
        return None
    for name in names:
        if name.endswith(_SPLIT_SUFFIXES[0]):
            return name.removesuffix(_SPLIT_SUFFIXES[0])
    raise _mismatch("had no low-rank split, but the job has one")


def _of_shape(name: str, values: Array, shape: Sequence[int]) -> Array:
    if values.shape != tuple(shape):
        raise _mismatch(
            f"trained {name} of shape {list(values.shape)}, but the job's model has {list(shape)}"
        )
    return values


def _mismatch(fact: str) -> InputError:
    return InputError(f"the run {fact}; give the job and --set options that it was compiled with")


def _diverged(name: str) -> NebulaError:
    return NebulaError(
        f"training diverged: {name} holds values that are not finite, so no model is written; "
        "export an earlier --step, or train with a lower learning_rate"
    )
