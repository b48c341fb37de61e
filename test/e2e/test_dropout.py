"""With dropout and shuffling, training is PyTorch's but for where the random bits come from."""

import numpy as np
import pytest

import draws
import dropout
import families
import pytorch_reference as pytorch
from harness import losses, nebula, topology, write_job
from nebula import job as jobs

SEED = 11


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three epochs of question answering, in several buckets and micro-batches on two clouds."""
    folder = tmp_path_factory.mktemp("dropout")
    config = families.BERT.config | {"num_hidden_layers": 2, "attention_probs_dropout_prob": 0.2}
    families.Family("bert", "question-answering", config, token_types=True).save(folder)
    drawing = {"dropout": True, "shuffle": True, "seed": SEED}
    file = write_job(
        folder / "job.toml",
        model={"source": "./model", "task": "question-answering"},
        data={"train": "rows.safetensors", "buckets": 2},
        train=pytorch.TRAIN | drawing | {"steps": 9, "micro_batches": 3},
        **topology(2),
    )
    job = jobs.load(file)
    model = dropout.starting_model(job)
    nebula("train", file, "--out", folder / "out")
    return job, model, folder / "out"


def test_pytorch_takes_the_same_steps_with_the_same_rows_and_masks(run):
    job, model, out = run
    expected = dropout.replay(job, model, dropout.dropout_streams(out))
    np.testing.assert_allclose(losses(out), expected, rtol=pytorch.TOLERANCE)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_their_rate_and_are_independent_along_every_axis(run, rate):
    streams = dropout.dropout_streams(run[2])
    assert len(streams) == 1 + 3 * 2
    masks = dropout.sample_masks(SEED, streams, rate, 8, (8, 6, 24, 24))
    found = np.concatenate(list(dropout.deviations(masks, rate).values()))
    assert np.abs(found).max() < 4.5
    assert found.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("axis", range(len(dropout.MASK_AXES)), ids=dropout.MASK_AXES)
def test_that_measure_finds_a_repeated_mask(axis):
    masks = dropout.sample_masks(SEED, [1, 2, 3], 0.1, 3, (3, 3, 8, 8))
    slices = np.moveaxis(masks, axis, 0)
    slices[2] = slices[0]
    assert dropout.deviations(masks, 0.1)[dropout.MASK_AXES[axis]].max() > 10


def test_a_batch_mixes_rows_from_all_over_the_file():
    """SQuAD lists an article's questions together, so batches of neighbours would learn slowly."""
    rows, size, parts = 6546, 8, 10
    order = np.ravel([draws.rows_of_step(SEED, step + 1, rows, size) for step in range(250)])
    assert len(set(order)) == len(order)
    part = order * parts // rows
    pairs = np.bincount(part[:-1] * parts + part[1:], minlength=parts**2)
    chi_squared = ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum()
    assert chi_squared < 150  # Its 99 degrees of freedom give 99 ± 14.
