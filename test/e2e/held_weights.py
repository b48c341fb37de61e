"""Reads the weights that bundles hold, by the layout that the manual gives."""

import numpy as np
import torch
from safetensors.torch import load_file


def of_bundles(out):
    files = out.glob("bundles/*/weights.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def bits_of(packed, shape):
    return {18: 4, 34: 8}[packed.numel() * 32 // int(np.prod(shape))]


def unpack(packed, shape):
    blocks = packed.reshape(int(np.prod(shape)) // 32, -1)
    scales, codes = blocks[:, :2].contiguous().view(torch.bfloat16).float(), blocks[:, 2:].int()
    if bits_of(packed, shape) == 4:
        codes = torch.cat([codes & 15, (codes >> 4) & 15], dim=1) - 8
    return (codes * scales).reshape(shape)


def take_over(model, held):
    """Gives `model` the values that are held. Returns the bits of each weight that is packed."""
    bits = {}
    for name, weight in model.named_parameters():
        if held[name].dtype == torch.int8:
            bits[name] = bits_of(held[name], weight.shape)
            values = unpack(held[name], weight.shape)
            assert (values - weight).norm() < 1.7 / 2 ** bits[name] * weight.norm(), name
            weight.data = values
    return bits
