"""Embeddings, against the losses of sentence-transformers on the whole batch."""

import json

import numpy as np
import pytest
import torch

import text_jobs
from harness import losses, nebula, topology
from nebula.errors import InputError
from nebula.tasks import preparation, trained
from text_tasks import random_records, write_records

TRIPLETS = random_records("embedding", 35, seed=0)
PAIRS = [{key: it[key] for key in ("anchor", "positive")} for it in TRIPLETS]
SCORED = [
    {"sentence1": it["anchor"], "sentence2": it["positive"], "score": index % 6}
    for index, it in enumerate(TRIPLETS)
]

pytestmark = pytest.mark.filterwarnings("ignore")


def load(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").eval()


def their_losses(source, records):
    from sentence_transformers.sentence_transformer import losses as kinds

    model, is_scored = load(source), "score" in records[0]
    loss = (kinds.CosineSimilarityLoss if is_scored else kinds.MultipleNegativesRankingLoss)(model)

    def loss_of(batch):
        texts = [
            model.preprocess([row[key] for row in batch]) for key in batch[0] if key != "score"
        ]
        return loss(texts, torch.tensor([row.get("score", 0) / 5 for row in batch]))

    return text_jobs.losses_in_pytorch(model, loss_of, records)


def set_pooling(source, mode, *, dense=False):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(source)), modules.Pooling(16, mode)]
    parts += [modules.Dense(16 * (1 if isinstance(mode, str) else len(mode)), 8)] * dense
    SentenceTransformer(modules=[*parts, modules.Normalize()]).save(str(source))


@pytest.mark.parametrize(
    ("records", "clouds", "micro_batches", "mode"),
    [
        (PAIRS, 1, 1, None),
        (TRIPLETS, 2, 4, "cls"),
        (SCORED, 2, 2, "mean"),
        pytest.param(PAIRS, 2, 2, ("max", "weightedmean"), marks=pytest.mark.soak),
        pytest.param(TRIPLETS, 1, 6, ("mean_sqrt_len_tokens", "lasttoken"), marks=pytest.mark.soak),
    ],
)
def test_steps_are_those_of_sentence_transformers(tmp_path, records, clouds, micro_batches, mode):
    train, out = {"micro_batches": micro_batches}, tmp_path / "out"
    job = text_jobs.write(tmp_path, "embedding", "bert", records, clouds=clouds, train=train)
    if mode:
        set_pooling(job.model.source, mode)
    reported = text_jobs.train(job, out)["eval"]

    assert losses(out) == pytest.approx(their_losses(job.model.source, records), abs=1e-3)
    assert reported == pytest.approx({"step": 10, **trained.evaluate(job, out)}, abs=1e-4)
    if records is not SCORED:
        model = load(out / "model")
        anchors, *others = ([row[key] for row in records[20:]] for key in records[0])
        scores = model.similarity(
            model.encode(anchors), model.encode(np.concatenate(others).tolist())
        )
        found = (scores.argmax(1) == torch.arange(len(anchors))).float().mean().item()
        assert reported["recall_at_1"] == pytest.approx(found)


@pytest.mark.parametrize(
    ("extra", "changes", "cause"),
    [
        ({}, ["data.negative=wrong"], 'has no column "wrong"'),
        ({"negative_1": ["a"] * 3}, [], '"negative_1" would not be read'),
        ({"label": [0, 1, 2]}, [], "look like classes"),
    ],
)
def test_columns_that_would_be_misread_are_refused(tmp_path, extra, changes, cause):
    records = [it | {key: extra[key][i % 3] for key in extra} for i, it in enumerate(PAIRS)]
    with pytest.raises(InputError, match=cause):
        preparation.prepare_cached(
            text_jobs.write(tmp_path, "embedding", "bert", records).overridden(changes)
        )


def test_a_score_beside_a_negative_is_not_read(tmp_path):
    def tensors(records):
        job = text_jobs.write(tmp_path, "embedding", "bert", records)
        return preparation.prepare_cached(job).splits

    assert tensors([it | {"score": 0.5} for it in TRIPLETS]) == tensors(TRIPLETS)


def test_documents_may_go_without_the_prefix(tmp_path):
    def tensors(records, *changes):
        job = text_jobs.write(tmp_path, "embedding", "bert", records).overridden(changes)
        return preparation.prepare_cached(job).splits

    written = [it | {"anchor": "who " + it["anchor"]} for it in PAIRS]
    assert tensors(PAIRS, 'data.prefix="who "', 'data.document_prefix=""') == tensors(written)


def test_replicas_share_one_batch(tmp_path):
    clouds = [{"name": "home", "threads": 1, "replicas": 2}]
    job = text_jobs.write(
        tmp_path, "embedding", "bert", TRIPLETS, clouds=1, train={"micro_batches": 3}, cloud=clouds
    )
    text_jobs.train(job, tmp_path / "out")
    assert losses(tmp_path / "out") == pytest.approx(
        their_losses(job.model.source, TRIPLETS), abs=1e-3
    )


def test_data_parallel_clouds_share_one_batch(tmp_path):
    job = text_jobs.write(tmp_path, "embedding", "bert", PAIRS)
    text = job.path.read_text()
    tables = ""
    for index, cloud in enumerate(topology(2)["cloud"]):
        name = cloud["name"]
        write_records(tmp_path / f"{name}.jsonl", PAIRS[index:20:2])
        tables += f'[[data]]\nname = "{name}"\ncloud = "{name}"\ntrain = "{name}.jsonl"\n'
        tables += 'eval = "eval.jsonl"\ntrust = ["home", "rented"]\n'
    job.path.write_text(text[: text.index("[data]")] + tables + text[text.index("[train]") :])
    text_jobs.train(job.overridden(["train.strategy=data"]), tmp_path / "out")
    assert losses(tmp_path / "out") == pytest.approx(
        their_losses(job.model.source, PAIRS), abs=1e-3
    )


def test_with_dropout_the_micro_batches_make_no_difference(tmp_path):
    """The pass that gathers the batch must drop just what the pass that trains does."""
    job = text_jobs.write(tmp_path, "embedding", "bert", PAIRS, train={"dropout": True})
    for count in (1, 3):
        text_jobs.train(job.overridden([f"train.micro_batches={count}"]), tmp_path / str(count))
    assert losses(tmp_path / "3") == pytest.approx(losses(tmp_path / "1"), rel=1e-4)


def test_predictions_are_those_of_the_library_also_after_a_dense_layer(tmp_path):
    job, out = text_jobs.write(tmp_path, "embedding", "bert", PAIRS, clouds=1), tmp_path / "out"
    set_pooling(job.model.source, "mean", dense=True)
    text_jobs.train(job, out)
    ours = json.loads(nebula("predict", job.path, out, "--text", "a good film").stdout)
    assert ours["embedding"] == pytest.approx(load(out / "model").encode("a good film"), abs=1e-5)
