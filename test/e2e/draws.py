"""The generator of support/Random.h in NumPy, so that a test can draw what a run draws."""

import numpy as np

STREAMS_PER_MODEL = 1 << 21


def derive(key, counter):
    key, counter = (np.asarray(value).astype(np.uint32) for value in (key, counter))
    with np.errstate(over="ignore"):
        bits = key + (counter + np.uint32(1)) * np.uint32(0x9E3779B9)
        bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
        bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


def row_keys(seed, step, rows):
    return derive(derive(derive(derive(0, seed >> 32), seed), step), np.arange(rows))


def uniform(keys, seed, shape, model=0):
    """What a node with this `seed` attribute draws: an array of `shape` for each key."""
    bits = derive(keys, derive(model * STREAMS_PER_MODEL, np.float32(seed).view(np.uint32)))
    for size in shape:
        bits = derive(bits[..., None], np.arange(size))
    return (((bits >> 9) + 0.5) / 2**23).astype(np.float32)
