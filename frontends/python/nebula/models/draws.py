"""Random numbers for new weights that are the same, bit for bit, on every machine.

Owners who compile one job apart must arrive at one plan. PyTorch's samplers and every library's
logarithm differ between processors and releases, so only the raw bits of PCG64 are used here, and
only those operations whose result IEEE 754 fixes. In a cloud, support/Draw.cpp does the same.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_CHUNK = 1 << 14  # Its temporaries stay in the processor's cache.
_LN_2 = 0.6931471805599453
_SQRT_HALF = 0.7071067811865476

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Draw:
    """All that decides a tensor's values."""

    key: str
    distribution: str  # a method of `Stream`
    parameters: Sequence[float]
    zero_row: int | None = None

    def values(self, shape: Sequence[int]) -> NDArray[np.float32]:
        method = getattr(Stream(self.key), self.distribution)
        values: NDArray[np.float32] = method(int(np.prod(shape)), *self.parameters).reshape(shape)
        if self.zero_row is not None:
            values[self.zero_row] = 0
        return values


class Stream:
    def __init__(self, key: str) -> None:
        self._bits = np.random.PCG64(int.from_bytes(hashlib.sha256(key.encode()).digest()))

    def generator(self) -> list[int]:
        """Its state and its increment, each as two halves with the high one first."""
        state = self._bits.state["state"]
        return [half for name in ("state", "inc") for half in divmod(state[name], 1 << 64)]

    def uniform(self, count: int, low: float, high: float) -> NDArray[np.float32]:
        return _gather(count, lambda: low + (high - low) * self._fractions())

    def normal(
        self, count: int, mean: float, std: float, low: float = -np.inf, high: float = np.inf
    ) -> NDArray[np.float32]:
        """Values outside the bounds are drawn again."""

        def chunk() -> Doubles:
            values = mean + std * self._standard_normals()
            return values[(low <= values) & (values <= high)]

        return _gather(count, chunk)

    def _fractions(self) -> Doubles:
        return (self._bits.random_raw(_CHUNK) >> np.uint64(11)) / float(1 << 53)

    def _standard_normals(self) -> Doubles:
        """Marsaglia's polar method."""
        x, y = 2 * self._fractions() - 1, 2 * self._fractions() - 1
        squares = x * x + y * y
        (inside,) = ((squares > 0) & (squares < 1)).nonzero()
        squares = squares[inside]
        scales = np.sqrt(-2 * _log(squares) / squares)
        return np.concatenate([x[inside] * scales, y[inside] * scales])


def _gather(count: int, chunk: Callable[[], Doubles]) -> NDArray[np.float32]:
    values, filled = np.empty(count, np.float32), 0
    while filled < count:
        more = chunk()[: count - filled]
        values[filled : filled + len(more)] = more
        filled += len(more)
    return values


def _log(values: Doubles) -> Doubles:
    """log(m 2^e) = 2 atanh((m - 1) / (m + 1)) + e log 2, by a series that is good to 1e-10."""
    mantissas, exponents = np.frexp(values)
    is_low = mantissas < _SQRT_HALF
    mantissas, exponents = mantissas + mantissas * is_low, exponents - is_low
    ratios = (mantissas - 1) / (mantissas + 1)
    squares, series = ratios * ratios, np.zeros_like(ratios)
    for power in (11, 9, 7, 5, 3, 1):
        series = series * squares + 1 / power
    return np.asarray(2 * ratios * series + exponents * _LN_2)
