"""The random operators have the distributions that ONNX states, and follow from the row keys."""

import numpy as np
import onnx
import pytest

import draws

KEYS = np.array([5, 6, -7, 8], np.int32)


@pytest.fixture
def draw(run_onnx):
    def run(nodes, x, outputs="y", keys=KEYS):
        sizes = ", ".join(map(str, x.shape))
        model = onnx.parser.parse_model(
            f'<opset_import: ["": 18]> main (float[N] rows, float[{sizes}] x) => ({outputs}) '
            f"{{ {nodes} }}"
        )
        outcome = run_onnx(model, {"rows": np.zeros(len(keys), "f"), "x": x, "row_keys": keys})
        outcome.assert_matches(outcome.imported, atol=1e-6)
        return outcome.imported

    return run


def test_uniform_draws_fill_their_range_evenly(draw):
    y = draw("y = RandomUniformLike <low = -1.0, high = 3.0> (x)", np.zeros((4, 5000), "f"))["y"]
    assert -1 < y.min() < y.max() < 3
    np.testing.assert_allclose(np.histogram(y, 8, (-1, 3))[0] / y.size, 1 / 8, atol=0.01)


def test_a_seed_names_the_stream(draw):
    nodes = """a = RandomUniformLike <seed = 3.0> (x)  b = RandomUniformLike <seed = 3.0> (x)
               c = RandomUniformLike(x)  d = RandomUniformLike(x)"""
    drawn = draw(nodes, np.zeros((4, 3, 5), "f"), "a, b, c, d")
    np.testing.assert_array_equal(drawn["a"], draws.uniform(KEYS, 3, (3, 5)))
    np.testing.assert_array_equal(drawn["a"], drawn["b"])
    assert len({drawn[name].tobytes() for name in "acd"}) == 3


def test_a_row_draws_the_same_in_any_bucket_and_micro_batch(draw):
    node = "same = Identity(x) y = RandomUniformLike(same)"
    whole = draw(node, np.zeros((4, 9, 2), "f"))["y"]
    merged = "flat = Flatten <axis = 2> (x) y = RandomUniformLike(flat)"
    part = draw(merged, np.zeros((2, 5, 2), "f"), keys=KEYS[[3, 1]])["y"]
    np.testing.assert_array_equal(part.reshape(2, 5, 2), whole[[3, 1], :5])


def test_bernoulli_draws_ones_at_each_probability(draw):
    probabilities = np.float32([0, 0.2, 0.9, 1])
    y = draw("y = Bernoulli <dtype = 9> (x)", np.tile(probabilities[:, None], 5000))["y"]
    assert y.dtype == bool
    assert (y[0].any(), y[3].all()) == (False, True)
    np.testing.assert_allclose(y.mean(1), probabilities, atol=0.02)


def test_multinomial_draws_from_the_softmax(draw):
    probabilities = np.float32([[0.1, 0.2, 0.7], [0.5, 0, 0.5], [1, 0, 0], [0.3, 0.3, 0.4]])
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities) + 7
    y = draw("y = Multinomial <sample_size = 5000> (x)", logits)["y"]
    assert (y.dtype, y.shape) == (np.int32, (4, 5000))
    shares = np.stack([np.bincount(row, minlength=3) for row in y]) / 5000
    np.testing.assert_allclose(shares, probabilities, atol=0.025)
    assert not shares[probabilities == 0].any()
