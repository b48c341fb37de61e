"""PyTorch models whose weights take no memory, and whose products take no time.

A hollow tensor has its true shape, and one element that stands for all.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def hollow(shape: Sequence[int], value: float = 0.0) -> Any:
    return torch.tensor(value, dtype=torch.float32).expand(tuple(shape))


def is_hollow_matrix(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dim() > 1
        and value.numel() > 1
        and not any(value.stride())
    )


def build(make: Callable[[], Any]) -> Any:
    """The model that `make` builds, with its matrices on the meta device. Vectors and buffers, such
    as rotary tables, keep their values."""

    def leave_out(module: Any, name: str, weight: Any) -> Any:
        if weight.is_meta or weight.dim() < 2:
            return None
        return torch.nn.Parameter(weight.to("meta"), weight.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(leave_out):
        return make()


def replace_meta(model: Any) -> Any:
    """Makes the parameters on the meta device hollow. Those that are tied stay so."""
    replaced: dict[int, tuple[Any, Any]] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_meta:
                new = torch.nn.Parameter(hollow(weight.shape), weight.requires_grad)
                setattr(module, name, replaced.setdefault(id(weight), (weight, new))[1])
    return model


class SkipProducts(TorchDispatchMode):  # type: ignore[misc]
    """Answers each op that would read a hollow matrix with zeros of the right shape."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or not any(map(is_hollow_matrix, args)):
            return op(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        shapes = op(*args, **kwargs)
        if op is torch.ops.aten.index.Tensor and args[0].dim() > 2:  # each token's own experts
            return hollow(shapes.shape)
        return tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), shapes)


class ReadOnUse(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Gives each function that takes one of these weights its true values, and keeps none."""

    def __init__(self, readers: Mapping[int, Callable[[], Any]]) -> None:
        """`readers` go by the `id` of the weight."""
        super().__init__()
        self._readers = readers

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def read(tensor: Any) -> Any:
            return self._readers[id(tensor)]() if id(tensor) in self._readers else tensor

        asked = getattr(getattr(op, "__self__", None), "__name__", op.__name__)
        if asked not in ("dtype", "device", "shape", "size", "ndim", "dim", "requires_grad"):
            args, kwargs = tree_map_only(torch.Tensor, read, (args, kwargs))
        return op(*args, **kwargs or {})


@contextmanager
def taken_apart(model: Any) -> Iterator[list[tuple[Any, str, str]]]:
    """Leaves the model with no state, since the exporter would copy that. Yields where each
    parameter stood: its module, its name there, and its whole name."""
    modules = dict(model.named_modules(remove_duplicate=False))
    before = [
        (m, dict(m._parameters), set(m._non_persistent_buffers_set)) for m in modules.values()
    ]
    places = []
    for path, module in modules.items():
        module._non_persistent_buffers_set.update(module._buffers)
        for name, _ in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            delattr(module, name)
            places.append((module, name, f"{path}.{name}".lstrip(".")))
    try:
        yield places
    finally:
        for module, name, _ in places:
            vars(module).pop(name, None)
        for module, parameters, transient in before:
            module._parameters, module._non_persistent_buffers_set = parameters, transient
