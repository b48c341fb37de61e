"""Rounds trained weights to 16 bits without losing what they learned.

Most changes of a short fine-tune are smaller than half a step of bfloat16, so the nearest value
would be the one that training began with. Here a value goes to either neighbour, with a chance in
proportion to how near it is. The change then survives on average, over a layer's many weights, and
a value that is exact in the type stays as it is.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.models.tensor_layout import numpy_type

NARROW_TYPES = {"BF16": "bfloat16", "F16": "float16"}


def round_fairly(values: NDArray[np.float32], dtype: str, key: str) -> NDArray[Any]:
    """`key` seeds the choices, so that an export repeats."""
    generator = np.random.PCG64(int.from_bytes(hashlib.sha256(key.encode()).digest()))
    noise = generator.random_raw(values.size // 4 + 1).view(np.uint16)[: values.size]
    noise = noise.reshape(values.shape)
    if dtype == "BF16":
        bits = (values.view(np.uint32) + noise) >> np.uint32(16)
        return np.asarray(bits, np.uint16).view(numpy_type(dtype))
    largest = np.finfo(np.float16).max
    with np.errstate(all="ignore"):
        values = np.where(np.isfinite(values), values.clip(-largest, largest), values)
        near = values.astype(np.float16)
        far = np.nextafter(near, np.where(values > near, np.inf, -np.inf).astype(np.float16))
        share = (values - near) / (far.astype(np.float32) - near)
        return np.where(noise < share * 65536, far, near)
