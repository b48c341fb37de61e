"""New weights have the distribution that their model asks for, and the same bits everywhere."""

import hashlib
import math
from statistics import NormalDist

import numpy as np
import pytest
import torch
from transformers import initialization

from families import BERT, GPT2, Family
from nebula.models.draws import Stream
from nebula.models.pytorch_draws import drawing

COUNT = 100_000
MODERN_BERT = Family("modernbert", "masked-lm", {"intermediate_size": 48})
T5 = Family("t5", "seq2seq", {"d_kv": 8, "d_ff": 48})


def distance(values, cdf):
    """Kolmogorov and Smirnov's statistic, which exceeds 1.95 once in a thousand samples."""
    shares = np.array([cdf(value) for value in np.sort(values).tolist()])
    return np.abs(shares - (np.arange(len(values)) + 0.5) / len(values)).max() * len(values) ** 0.5


def test_the_distributions():
    stream, normal = Stream("test"), NormalDist(1, 3)
    assert distance(stream.uniform(COUNT, -1, 3), lambda x: (x + 1) / 4) < 1.95
    assert distance(stream.normal(COUNT, 1, 3), normal.cdf) < 1.95
    low, high = normal.cdf(0), normal.cdf(5)
    cut = stream.normal(COUNT, 1, 3, 0, 5)
    assert distance(cut, lambda x: (normal.cdf(x) - low) / (high - low)) < 1.95


def test_the_bits_never_change():
    """Owners on other machines, with other releases of every library, rely on them."""
    with drawing(7, "test"):
        tensors = [torch.empty(300, 70).normal_(0, 0.02), torch.nn.Linear(50, 9).weight.detach()]
        tensors += [torch.randn(5), initialization.trunc_normal_(torch.empty(99))]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors))
    assert digest.hexdigest()[:16] == "a4474656b91009e7"


@pytest.mark.parametrize("family", [BERT, GPT2, MODERN_BERT, T5], ids=str)
def test_a_model_is_drawn_as_it_asks_and_not_by_pytorch(family):
    config, kind = family.build().config, type(family.build())
    plain = kind(config)
    with drawing(0, "model"):
        ours = kind(config)
    with drawing(0, "model"):
        torch.manual_seed(1)
        again = kind(config)
    for name, expected in plain.state_dict().items():
        weight = ours.state_dict()[name]
        assert torch.equal(weight, again.state_dict()[name]), name
        assert torch.equal(weight == 0, expected == 0), name  # Biases, and rows for padding.
        noise = 5 * expected.std().nan_to_num().item() / math.sqrt(weight.numel())
        assert weight.std().item() == pytest.approx(expected.std().item(), abs=noise), name
        assert weight.mean().item() == pytest.approx(expected.mean().item(), abs=1.5 * noise), name
    matrices = [w.detach().numpy().tobytes() for w in ours.parameters() if w.dim() == 2]
    assert len(set(matrices)) == len(matrices)


def test_a_tensor_does_not_depend_on_others_of_another_kind():
    with drawing(0, "head"):
        first = torch.randn(4, 4)
    with drawing(0, "head"):
        torch.rand(4, 4), torch.randn(3)
        assert torch.equal(torch.randn(4, 4), first)


def test_rotary_frequencies_are_correctly_rounded():
    """PyTorch's own differ between processors with and without AVX2, for Qwen's base."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    sizes = {"head_dim": 128, "intermediate_size": 48, "num_key_value_heads": 2}
    with drawing(0, "model"):
        model = Family("qwen3", "causal-lm", sizes | {"rope_parameters": rope}).build()
    powers = np.float32([1e6 ** (index / 64) for index in range(64)])
    np.testing.assert_equal(model.model.rotary_emb.inv_freq.numpy(), 1 / powers)
