"""Generators and a discriminator train as a PyTorch version that is given the same draws."""

import importlib.util
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

import draws
import pytorch_reference as pytorch
import text_tasks
import tiny_recipes as tiny
from bare_clouds import Run
from harness import checkpoint, losses, nebula, read_lines, settings, wait_until, write_job

MASK_PROBABILITY = 0.3
# Each generator's rows of a step, in the ratio of the data sets' weights.
SHARES = {"mono": 6, "paired": 2}
RECORDS = {
    "mono": text_tasks.random_records("masked-lm", 14, seed=0),
    "paired": text_tasks.random_records("seq2seq", 5, seed=1),
}


def write_electra(folder, file="job.toml", cloud_of=lambda name: name):
    clouds = list(dict.fromkeys(map(cloud_of, [*SHARES, "hub"])))
    generators = [
        {"name": name, "source": name, "task": "electra-generator", "data": name} for name in SHARES
    ]
    generators[1]["train"] = {"learning_rate_factor": 2}
    discriminator = {"name": "hub", "source": "hub", "task": "electra-discriminator"}
    return write_job(
        folder / file,
        model=[
            model | {"cloud": cloud_of(model["name"])}
            for model in [*generators, discriminator | {"from": list(SHARES)}]
        ],
        data=[
            {
                "name": name,
                "train": f"{name}.jsonl",
                "eval": f"{name}.jsonl",
                "cloud": cloud_of(name),
                "share_with": clouds[-1:] if len(clouds) > 1 else [],
                "weight": share,
                "mask_probability": MASK_PROBABILITY,
                "buckets": 2 if name == "mono" else 1,
            }
            for name, share in SHARES.items()
        ],
        train=tiny.TRAIN,
        cloud=[{"name": cloud, "threads": 1} for cloud in clouds],
        link=[{"between": [cloud, clouds[-1]]} for cloud in clouds[:-1]],
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("electra")
    tiny.write_bert(folder / "mono", seed=0, num_hidden_layers=1)
    tiny.write_bert(folder / "paired", seed=1, num_hidden_layers=1, hidden_size=8)
    tiny.write_bert(folder / "hub", seed=2, num_hidden_layers=1)
    for name, records in RECORDS.items():
        text_tasks.write_records(folder / f"{name}.jsonl", records)
    tiny.export(file := write_electra(folder))
    return file


@pytest.fixture(scope="module")
def out(job):
    nebula("train", job, "--out", job.parent / "out")
    return job.parent / "out"


def corrupt(generator, tokenizer, ids, key, index):
    """One row's summed loss, its count of masks, and its ids with the generator's samples."""
    framing = [tokenizer.cls_token_id, tokenizer.sep_token_id]
    words = tiny.shuffled_words(ids, framing, key, index)
    masked = words[: max(1, int(len(words) * MASK_PROBABILITY + 0.5001))]
    original, shown, filled = (torch.tensor(ids) for _ in range(3))
    shown[masked] = tokenizer.mask_token_id
    logits = generator(shown[None]).logits[0, masked]
    noise = -np.log(-np.log(draws.uniform(key, 2, logits.shape, index)))
    filled[masked] = (logits + torch.from_numpy(noise)).argmax(1)
    filled = torch.where(filled == tokenizer.pad_token_id, original, filled)
    return functional.cross_entropy(logits, original[masked], reduction="sum"), len(masked), filled


@pytest.fixture(scope="module")
def reference(job):
    """A trainer for each model, after all steps. Rows go one by one, without padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.parent / "hub")
    models = {n: transformers.BertForMaskedLM.from_pretrained(job.parent / n) for n in SHARES}
    trainers = {
        name: tiny.Trainer(tiny.named(name, models[name].named_parameters()), factor)
        for factor, name in enumerate(SHARES, 1)
    }
    encoder = transformers.BertModel.from_pretrained(job.parent / "hub")
    start = tiny.export(job)["hub"]
    head = {n: start[n].requires_grad_() for n in start if n.startswith("discriminator_")}
    trainers["hub"] = tiny.Trainer(tiny.named("hub", [*encoder.named_parameters(), *head.items()]))

    for step in range(1, tiny.STEPS + 1):
        logits, flags = [], []
        for index, (name, share) in enumerate(SHARES.items()):
            rows = [tokenizer(*record.values())["input_ids"] for record in RECORDS[name]]
            total = count = 0
            for ids, key in tiny.batch(rows, share, step, index):
                loss, masks, filled = corrupt(models[name], tokenizer, ids, key, index)
                total, count = total + loss, count + masks
                states = encoder(filled[None]).last_hidden_state[0]
                states = functional.gelu(
                    tiny.linear(head, "discriminator_predictions.dense", states)
                )
                logits.append(
                    tiny.linear(head, "discriminator_predictions.dense_prediction", states)
                )
                flags.append(filled != torch.tensor(ids))
            trainers[name].step(total / count)
        targets = torch.cat(flags).float()
        assert 0 < targets.mean() < MASK_PROBABILITY
        trainers["hub"].step(
            functional.binary_cross_entropy_with_logits(torch.cat(logits)[:, 0], targets)
        )
    return trainers


def assert_trained_as(out, reference):
    steps = read_lines(out / "metrics.jsonl")
    np.testing.assert_allclose(losses(out), reference["hub"].losses, pytorch.TOLERANCE)
    expected = {}
    for name, trainer in reference.items():
        actual = [step[f"loss.{name}"] for step in steps]
        np.testing.assert_allclose(actual, trainer.losses, pytorch.TOLERANCE, err_msg=name)
        expected |= trainer.first_gradients
    pytorch.assert_same_gradients(pytorch.first_gradients(out), expected)


def test_against_pytorch(out, reference):
    assert_trained_as(out, reference)


def test_only_ids_and_flags_cross_and_nothing_returns(out):
    plan = json.loads((out / "bundles/plan.json").read_text())
    received = {cloud["name"]: cloud["receives"] for cloud in plan["clouds"]}
    assert received["mono"] == received["paired"] == []
    revealed = {name for tensor in received["hub"] for name in tensor["reveals"]}
    assert revealed == {"corrupted_input_ids", "replaced", "row_weights"}
    # The vocabulary has 128 tokens, so an id takes 7 bits and its flag 1.
    for tensor in received["hub"]:
        kind, shape = tensor["type"].split("[")
        bits = {"I64": 7, "BOOL": 1, "F32": 32}[kind] * np.prod(json.loads(f"[{shape}"))
        assert tensor["bytes"] <= bits / 8 + 1


def test_the_discriminator_comes_back_as_an_encoder(out):
    trained = checkpoint(out, tiny.STEPS, "weights")
    for name, folder, kind in [
        ("hub", "model", transformers.AutoModel),
        ("paired", "model/paired", transformers.AutoModelForMaskedLM),
    ]:
        model, report = kind.from_pretrained(out / folder, output_loading_info=True)
        assert not report["missing_keys"]
        weights = tiny.named(name, model.named_parameters())
        for weight in weights.keys() - {"hub/pooler.dense.weight", "hub/pooler.dense.bias"}:
            np.testing.assert_array_equal(weights[weight].detach(), trained[weight], weight)
    assert transformers.AutoTokenizer.from_pretrained(out / "model").mask_token


def test_ids_do_not_leave_without_share_with(job):
    result = nebula("plan", job, "--set=data.paired.share_with=[]", status=2)
    assert 'could read the data "paired"' in result.stderr


def test_another_vocabulary_is_refused(job, tmp_path):
    tiny.write_bert(tmp_path, seed=0, num_hidden_layers=1)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path).get_vocab()
    tokens["good"], tokens["bad"] = tokens["bad"], tokens["good"]
    transformers.BertTokenizer(vocab=tokens).save_pretrained(tmp_path)
    tiny.export(job, f"model.mono.source={tmp_path}")
    result = nebula("plan", job, f"--set=model.mono.source={tmp_path}", status=2)
    assert all(word in result.stderr for word in ('"mono"', '"hub"', "vocabulary"))


@pytest.mark.soak
def test_one_cloud_trains_the_same(job, reference, tmp_path):
    nebula("train", write_electra(job.parent, "one.toml", lambda _: "all"), "--out", tmp_path)
    assert_trained_as(tmp_path, reference)


@pytest.mark.soak
@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="OpenVINO is not installed")
def test_the_discriminator_trains_on_the_npu_backend(job, reference, tmp_path):
    on_npu = settings({"cloud.hub.device": "npu", "cloud.hub.npu_target": "CPU"})
    nebula("train", job, "--out", tmp_path, *on_npu)
    assert_trained_as(tmp_path, reference)


@pytest.mark.soak
def test_eval_and_predict(job, out):
    reported = json.loads((out / "summary.json").read_text())["eval"]["loss"]
    # The masks and samples are others.
    assert json.loads(nebula("eval", job, out, "--json").stdout) == {
        "loss": pytest.approx(reported, rel=0.05)
    }
    result = json.loads(nebula("predict", job, out, "--text", "the film was good").stdout)
    assert result["tokens"] == ["[CLS]", "the", "film", "was", "good", "[SEP]"]
    assert [0 < chance < 1 for chance in result["replaced"]] == [True] * 6


@pytest.mark.soak
def test_training_goes_on_while_a_generator_is_away(job, tmp_path):
    options = settings(
        {
            "cloud.paired.away_after": "1s",
            "train.steps": 10**6,
            "train.checkpoint_every": 10,
            "train.keep_checkpoints": 2,
        }
    )
    nebula("compile", job, "--out", tmp_path / "bundles", *options)
    links = [(name, "hub") for name in SHARES]
    compiled = SimpleNamespace(folder=tmp_path, clouds=[*SHARES, "hub"], links=links)
    with Run(compiled, tmp_path / "runs") as run:

        def advance(cloud, beyond):
            wait_until(lambda: max(run.metrics("step", cloud), default=0) > beyond + 30)
            return run.metrics("step", cloud)[-1]

        run.start()
        advance("paired", 0)
        run.kill("paired")
        left = run.metrics("step", "paired")[-1]
        alone = advance("hub", left)
        run.start("paired")
        advance("paired", alone)
        for process in run.processes.values():
            process.terminate()
        run.expect_exit(75)
        assert left + 1 not in run.metrics("step", "paired")
        steps = run.metrics("step", "hub")
        assert steps == list(range(1, len(steps) + 1))

    folders = [tmp_path / "runs" / cloud for cloud in ("mono", "hub")]
    result = nebula("export", job, *folders, "--out", tmp_path, *options)
    assert 'model "paired" is left out' in result.stderr
    assert {file.parent.name for file in tmp_path.glob("model/**/config.json")} == {"model", "mono"}
