"""Lets a PyTorch model initialise itself as it likes, with numbers from `draws`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers.initialization import TORCH_INIT_FUNCTIONS

from nebula.models.draws import Draw

_aten = torch.ops.aten

_IN_PLACE = {_aten.normal_: "normal", _aten.uniform_: "uniform"}
_STANDARD = {
    _aten.randn: "normal",
    _aten.randn_like: "normal",
    _aten.rand: "uniform",
    _aten.rand_like: "uniform",
}
_DEFAULTS = (0.0, 1.0)
# Rotary frequencies and tables of positions come from these, whose last bit depends on the
# processor. Computed in 64 bits and rounded to 32, they all but never differ.
_INEXACT = (_aten.pow, _aten.exp, _aten.log, _aten.sin, _aten.cos)


class Draws(TorchDispatchMode):  # type: ignore[misc]
    """A tensor's values follow from the seed, its shape, its distribution and how many such
    tensors came before it. What else a release of a library draws does not move them.

    If it `notes`, it keeps for each tensor on the meta device how that would have been filled."""

    def __init__(self, seed: str, notes: bool) -> None:
        super().__init__()
        self._seed = seed
        self._counts: Counter[str] = Counter()
        self._filled: list[Any] = []
        self._notes = notes
        self._noted: dict[Any, Draw | None] = {}  # by storage

    def noted(self, tensor: Any) -> Draw | None:
        """None if more has been done to the tensor than a `Draw` can say."""
        return self._noted.get(tensor.untyped_storage())

    def has_filled(self, tensor: Any) -> bool:
        return any(filled is tensor.untyped_storage() for filled in self._filled)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if distribution := _IN_PLACE.get(op.overloadpacket):
            tensor, *given = args
            return self._fill(tensor, distribution, *given, *_DEFAULTS[len(given) :])
        if self._notes and op._schema.is_mutable and getattr(args[0], "is_meta", False):
            self._note_change(op.overloadpacket, *args[:2])
        result = op(*args, **kwargs or {})
        if distribution := _STANDARD.get(op.overloadpacket):
            return self._fill(result, distribution, *_DEFAULTS)
        if op.overloadpacket in _INEXACT and result.dtype == torch.float32 and not kwargs:
            return result.copy_(op(*tree_map_only(torch.Tensor, torch.Tensor.double, args)))
        return result

    def truncated_normal(
        self, tensor: Any, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Any:
        with torch.no_grad():
            return self._fill(tensor, "normal", mean, std, a, b)

    def _fill(self, tensor: Any, distribution: str, *parameters: float) -> Any:
        if tensor.is_meta and not self._notes:
            return tensor
        # A scale such as width ** -0.5 may differ in its last bit from one C library to the next.
        rounded = [float(f"{parameter:.9g}") for parameter in parameters]
        kind = f"{list(tensor.shape)} {distribution} {rounded}"
        self._counts[kind] += 1
        draw = Draw(f"{self._seed} {kind} {self._counts[kind]}", distribution, rounded)
        if tensor.is_meta:
            self._noted[tensor.untyped_storage()] = draw if _is_whole(tensor) else None
            return tensor
        self._filled.append(tensor.untyped_storage())
        return tensor.copy_(torch.from_numpy(draw.values(tensor.shape)))

    def _note_change(self, op: Any, tensor: Any, value: Any = 0.0) -> None:
        before, after = self.noted(tensor), None
        if op in (_aten.zero_, _aten.fill_) and isinstance(value, int | float):
            row, rest = divmod(tensor.storage_offset(), max(1, tensor.numel()))
            if _is_whole(tensor):
                after = Draw("", "uniform", [float(value)] * 2)
            elif before and before.zero_row is None and tensor.stride() == (1,):
                after = replace(before, zero_row=row) if value == rest == 0 else None
        self._noted[tensor.untyped_storage()] = after


def _is_whole(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())


@contextmanager
def drawing(seed: int, purpose: str, notes: bool = False) -> Iterator[Draws]:
    draws = Draws(f"{seed} {purpose}", notes)
    torch.manual_seed(seed)  # for any sampler that `Draws` does not know
    # PyTorch composes this one of other ops, in ways that change with its release.
    original = TORCH_INIT_FUNCTIONS["trunc_normal_"]
    TORCH_INIT_FUNCTIONS["trunc_normal_"] = draws.truncated_normal
    try:
        with draws:
            yield draws
    finally:
        TORCH_INIT_FUNCTIONS["trunc_normal_"] = original
