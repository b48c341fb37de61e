"""A checkpoint's tensors, seen as changes to the weights of the model that the run began with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.errors import InputError, NebulaError
from nebula.export.descriptions import LORA_ROLES, SPLIT_ROLES, TRANSPOSED_LORA_ROLES, Description
from nebula.job import Job

Array = NDArray[Any]


class TrainedWeights:
    def __init__(
        self, job: Job, tensors: Mapping[str, Array], descriptions: Iterable[Description]
    ) -> None:
        self._tensors = tensors
        self._scale = job.model.lora["alpha"] / job.model.lora["rank"] if job.model.lora else 0.0
        # The factors of a rewrite that the job lacks count as weights, which its model may have.
        lora_roles = (*LORA_ROLES, *TRANSPOSED_LORA_ROLES) if job.model.lora else ()
        split_roles = SPLIT_ROLES if job.settings.get("model", {}).get("low_rank_split") else ()
        self._factors = {
            (it.of, it.role): it.name
            for it in descriptions
            if it.role in (*lora_roles, *split_roles)
        }
        self.adapted = {weight for weight, role in self._factors if role in lora_roles}
        self.split = next((weight for weight, role in self._factors if role in split_roles), None)
        if split_roles and not self.split:
            raise _mismatch("had no low-rank split, but the job has one")
        self.replaced = set(tensors) - set(self._factors.values())

    def __contains__(self, name: str) -> bool:
        return name in self.replaced or name in self.adapted

    def check_names(self, names: Iterable[str]) -> None:
        """Refuses a model that lacks any of the trained weights."""
        trained = self.replaced | self.adapted | ({self.split} if self.split else set())
        if absent := sorted(trained - set(names)):
            raise _mismatch(f"trained {absent[0]}, but the job's model has no such weight")

    def value(
        self,
        name: str,
        shape: Sequence[int],
        original: Callable[[], Array],
        rows: slice = slice(None),
    ) -> Array:
        """The weight after training, with LoRA's product merged in. Of an adapted weight it can
        give some `rows`, which are then those of `original`."""
        if name in self.replaced:
            values = self._tensors[name]
            _check_shape(name, values.shape, shape)
        else:
            down, up = self.factors(name)
            left, right = (down.T, up.T) if self.is_transposed(name) else (up, down)
            _check_shape(name, (len(left), right.shape[1]), shape)
            with np.errstate(all="ignore"):
                values = original() + self._scale * (left[rows] @ right)
        # A bias may forbid a token by minus infinity from the start.
        if (odd := ~np.isfinite(values)).any() and (values[odd] != original()[odd]).any():
            raise _diverged(name)
        return values

    def is_transposed(self, name: str) -> bool:
        return (name, TRANSPOSED_LORA_ROLES[0]) in self._factors

    def factors(self, name: str) -> tuple[Array, Array]:
        """As PEFT has them: A [rank, inputs] and B [outputs, rank]."""
        is_transposed = self.is_transposed(name)
        roles = TRANSPOSED_LORA_ROLES if is_transposed else LORA_ROLES
        down, up = self._factors_of(name, roles).values()
        return (down.T, up.T) if is_transposed else (down, up)

    def split_factors(self) -> dict[str, Array]:
        """What the low-rank split put in place of the weight `split`, in order."""
        factors = self._factors_of(self.split, SPLIT_ROLES) if self.split else {}
        if odd := [name for name, values in factors.items() if not np.isfinite(values).all()]:
            raise _diverged(odd[0])
        return factors

    def _factors_of(self, weight: str, roles: Sequence[str]) -> dict[str, Array]:
        if absent := [role for role in roles if (weight, role) not in self._factors]:
            raise _mismatch(f"saved no {absent[0]} of {weight}")
        names = [self._factors[weight, role] for role in roles]
        return {name: self._tensors[name] for name in names}


def _check_shape(name: str, trained: Sequence[int], shape: Sequence[int]) -> None:
    if tuple(trained) != tuple(shape):
        raise _mismatch(
            f"trained {name} of shape {list(trained)}, but the job's model has {list(shape)}"
        )


def _mismatch(fact: str) -> InputError:
    return InputError(f"the run {fact}; give the job and --set options that it was compiled with")


def _diverged(name: str) -> NebulaError:
    return NebulaError(
        f"training diverged: {name} holds values that are not finite, so no model is written; "
        "export an earlier --step, or train with a lower learning_rate"
    )
