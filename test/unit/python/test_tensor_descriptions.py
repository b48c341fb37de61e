"""An export goes by what a checkpoint says of its tensors, or else by their names."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from nebula.errors import InputError
from nebula.export.checkpoint import Checkpoint, Share
from nebula.export.trained_weights import TrainedWeights

DOWN, UP = np.float32([[1, 2, 3]]), np.float32([[4], [5]])
MERGED = 1 + 2 * UP @ DOWN


def trained(folder, tensors, state, model=None, split=False):
    save_file(tensors, folder / "weights.safetensors")
    (folder / "state.json").write_text(json.dumps(state))
    weights = Checkpoint(1, "", [Share("home", 1, folder)]).weights(model)
    job = SimpleNamespace(
        model=SimpleNamespace(lora={"rank": 1, "alpha": 2}),
        settings={"model": {"low_rank_split": split}},
    )
    return TrainedWeights(job, weights, weights.descriptions)


def merged(weights, name, shape=(2, 3)):
    return weights.value(name, shape, lambda: np.ones(shape, np.float32))


def test_the_description_counts_and_not_the_name(tmp_path):
    tensors = {"a/p": DOWN, "a/q": UP, "a/own.lora_A": DOWN, "b/w": UP}
    entries = [
        {"name": "a/p", "role": "lora_A", "of": "a/w", "model": "a"},
        {"name": "a/q", "role": "lora_B", "of": "a/w", "model": "a"},
        {"name": "a/own.lora_A", "model": "a"},
        {"name": "a/p.moment", "of": "a/p", "model": "a"},
        {"name": "b/w", "model": "b"},
    ]
    first = trained(tmp_path, tensors, {"tensors": entries}, "a")
    assert (first.adapted, first.replaced) == ({"w"}, {"own.lora_A"})
    np.testing.assert_array_equal(merged(first, "w"), MERGED)
    second = trained(tmp_path, tensors, {"tensors": entries}, "b")
    assert (second.adapted, second.replaced) == (set(), {"w"})


def test_the_split_has_its_factors_in_order(tmp_path):
    roles = {"x": "svd_right", "y": "svd_left", "z": "svd_middle"}
    entries = [{"name": name, "role": role, "of": "w"} for name, role in roles.items()]
    tensors = dict.fromkeys([*roles, "in/bias"], UP)
    weights = trained(tmp_path, tensors, {"tensors": entries}, split=True)
    assert (weights.split, weights.replaced) == ("w", {"in/bias"})
    assert list(weights.split_factors()) == ["y", "z", "x"]


@pytest.mark.parametrize("state", [{}, {"tensors": []}])
@pytest.mark.parametrize("model", [None, "a"])
def test_the_first_release_and_its_bundles_go_by_names(tmp_path, state, model):
    tensors = {"in/w.lora_A": DOWN, "in/w.lora_B": UP, "t.lora_A_T": DOWN.T, "t.lora_B_T": UP.T}
    tensors |= dict.fromkeys(["s.svd_left", "s.svd_middle", "s.svd_right", "bias"], UP)
    if model:
        tensors = {f"a/{name}": values for name, values in tensors.items()} | {"b/w": UP}
    weights = trained(tmp_path, tensors, state, model, split=True)
    assert (weights.adapted, weights.split, weights.replaced) == ({"in/w", "t"}, "s", {"bias"})
    np.testing.assert_array_equal(merged(weights, "in/w"), MERGED)
    np.testing.assert_array_equal(merged(weights, "t", (3, 2)), MERGED.T)


@pytest.mark.parametrize("entries", [3, [3], [{"role": "lora_A"}], [{"name": []}]])
def test_a_damaged_description_is_refused(tmp_path, entries):
    with pytest.raises(InputError, match=r"state\.json: is damaged"):
        trained(tmp_path, {"p": DOWN}, {"tensors": entries})


def test_a_factor_without_its_partner_is_refused(tmp_path):
    entries = [{"name": "p", "role": "lora_A", "of": "w"}]
    with pytest.raises(InputError, match="saved no lora_B of w"):
        merged(trained(tmp_path, {"p": DOWN}, {"tensors": entries}), "w")
