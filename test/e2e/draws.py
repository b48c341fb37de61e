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


def rows_of_step(seed, step, rows, batch_size):
    """The shuffled rows that a step takes, as in runtime/data/RowOrder.cpp."""
    epoch, batch = divmod(step - 1, -(-rows // batch_size))
    key = row_keys(seed, 0, epoch + 1)[epoch]
    half = max(2, ((rows - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1

    def permuted(position):
        high, low = position >> half, position & mask
        for turn in range(12):
            high, low = low, high ^ (int(derive(derive(key, turn), low)) & mask)
        position = high << half | low
        return position if position < rows else permuted(position)

    return [permuted(position) for position in range(rows)[batch * batch_size :][:batch_size]]


def element_keys(keys, stream, shape):
    """An array of `shape` for each key."""
    bits = derive(keys, stream)
    for size in shape:
        bits = derive(bits[..., None], np.arange(size))
    return bits


def dropped(keys, stream, shape, rate):
    return element_keys(keys, stream, shape) < int(rate * 2**32)


def masked(keys, ids, maskable, probability, mask_id, vocabulary):
    """A masked language model's inputs and labels, as in passes/inputs/DrawMasks.cpp."""
    choice, fate, token = (
        element_keys(keys, (3 << 28) + stream, ids.shape[1:]) >> 2 for stream in range(3)
    )
    chosen = (maskable != 0) & (choice < int(probability * 2**30))
    shown = np.where(fate < int(0.9 * 2**30), token % vocabulary, ids)
    shown = np.where(fate < int(0.8 * 2**30), mask_id, shown)
    return np.where(chosen, shown, ids), np.where(chosen, ids, -100)


def uniform(keys, seed, shape, model=0):
    """What a node with this `seed` attribute draws: an array of `shape` for each key."""
    stream = derive(model * STREAMS_PER_MODEL, np.float32(seed).view(np.uint32))
    return (((element_keys(keys, stream, shape) >> 9) + 0.5) / 2**23).astype(np.float32)
