"""Each family's model/ has the reported loss, in transformers 4.57 and 5 and as a PEFT adapter."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import families
import pytorch_reference as pytorch
import transformers_4
from harness import topology, write_job
from nebula.cli import main


def variant(family, **config):
    return replace(family, config=family.config | config)


# transformers 5 renames GPT-NeoX's head, moves rope_theta, and claims that FLAN-T5's head is tied.
QUICK = [
    variant(families.RELATIVES[1], num_hidden_layers=1, rotary_emb_base=50),
    variant(families.MORE_RELATIVES[-1], tie_word_embeddings=False, num_hidden_layers=1),
]
OTHERS = [
    variant(families.LLAMA, tie_word_embeddings=True, rope_theta=50.0),
    families.BERT,
    families.GPT2,
    *families.SUPPORTED,
    *families.RELATIVES,
    *families.MORE_RELATIVES,
]


@pytest.fixture(scope="module")
def old():
    if not transformers_4.PACKAGES.is_dir():
        pytest.skip("transformers 4.57 is not installed; run `tools/dev test`")
    with transformers_4.started() as remote:
        yield remote


def table_names(model):
    """The input and output embeddings, which many families tie."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    weights = {id(table.weight) for table in tables if table is not None}
    return [name for name, weight in model.named_parameters() if id(weight) in weights]


@pytest.mark.filterwarnings("ignore")  # PEFT's, about ties, and the exporter's
@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(f, marks=pytest.mark.soak) for f in OTHERS)], ids=str
)
def test_every_form_gives_the_same_outputs(family, old, tmp_path):
    old.save(family, tmp_path)
    source, out, rows = tmp_path / "model", tmp_path / "out", family.rows()
    start = transformers_4.load(family, source)
    job = write_job(
        tmp_path / "job.toml",
        model={
            "source": "model",
            "task": family.task,
            "lora": {"rank": 2, "also_train": table_names(start)},
        },
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 1},
        train={"steps": 3, "batch_size": 10, "micro_batches": 1, "learning_rate": 0.02},
        **topology(1),
    )
    assert main(["train", str(job), "--out", str(out)]) == 0

    merged = transformers_4.load(family, out / "model")
    reported = json.loads((out / "summary.json").read_text())["eval"]["loss"]
    assert pytorch.loss_of(merged, rows).item() == pytest.approx(reported, pytorch.TOLERANCE)
    expected, untrained = transformers_4.logits(merged, rows), transformers_4.logits(start, rows)
    assert not torch.allclose(expected, untrained, atol=1e-2)

    def assert_close(actual, wanted):
        torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=1e-4)

    assert_close(old.logits(family, source), untrained)
    assert_close(old.logits(family, out / "model"), expected)
    names = [load_file(folder / "model.safetensors").keys() for folder in (source, out / "model")]
    assert names[0] == names[1]

    assert_close(old.logits(family, out / "adapter"), expected)
    adapted = transformers_4.load(family, out / "adapter")
    assert_close(transformers_4.logits(adapted, rows), expected)
    assert_close(transformers_4.logits(adapted.merge_and_unload(), rows), expected)
