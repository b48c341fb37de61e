"""Two frozen BERTs with adapters train and translate as a PyTorch version written by hand."""

import json

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

import draws
import pytorch_reference as pytorch
import text_tasks
import tiny_recipes as tiny
from harness import losses, nebula, settings, write_job

RECORDS = text_tasks.random_records("seq2seq", 20, seed=0)
SIDES = {"encoder": "source", "decoder": "target"}
LONGEST = 48


def write_abnet(folder, file="job.toml", cloud_of=lambda side: side):
    clouds = list(dict.fromkeys(map(cloud_of, SIDES.values())))
    models = [
        {"name": n, "source": n, "task": f"abnet-{n}", "data": side, "cloud": cloud_of(side)}
        for n, side in SIDES.items()
    ]
    return write_job(
        folder / file,
        model=[
            models[0] | {"adapter_width": 6},
            models[1] | {"adapter_width": 12, "from": "encoder"},
        ],
        data=[
            {
                "name": side,
                "train": f"{side}.txt",
                "eval": f"{side}.txt",
                "cloud": cloud_of(side),
                "max_length": LONGEST,
                "buckets": 1,
            }
            for side in SIDES.values()
        ],
        train=tiny.TRAIN,
        cloud=[{"name": cloud, "threads": 1} for cloud in clouds],
        link=[{"between": clouds, "forward": "none", "backward": "none"}] * (len(clouds) - 1),
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abnet")
    tiny.write_bert(folder / "encoder", seed=0, hidden_size=24)
    tiny.write_bert(folder / "decoder", seed=1)
    for side in SIDES.values():
        (folder / f"{side}.txt").write_text("".join(f"{record[side]}\n" for record in RECORDS))
    tiny.export(file := write_abnet(folder))
    return file


@pytest.fixture(scope="module")
def out(job):
    nebula("train", job, "--out", job.parent / "out")
    return job.parent / "out"


class Abnet:
    """Takes one row at a time, without padding. `stored` gives the weights that are not BERT's."""

    def __init__(self, folder, stored):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "decoder")
        self.encoder = transformers.BertModel.from_pretrained(folder / "encoder")
        self.decoder = transformers.BertForMaskedLM.from_pretrained(folder / "decoder")
        self.weights = {
            f"{model}/{name}": weight.requires_grad_()
            for model in SIDES
            for name, weight in stored[model].items()
            if name.startswith(("adapters.", "length_head."))
        }

    def linear(self, name, states):
        return tiny.linear(self.weights, name, states)

    def norm(self, name, states):
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(states, scale.shape, scale, bias)

    def feed_forward(self, name, states):
        return self.linear(f"{name}.second", self.linear(f"{name}.first", states).relu())

    def encode(self, text):
        states = self.encoder.embeddings(torch.tensor([self.tokenizer(text)["input_ids"]]))
        for index, layer in enumerate(self.encoder.encoder.layer):
            name, states = f"encoder/adapters.{index}", layer(states)
            states = states + self.feed_forward(name, self.norm(f"{name}.norm", states))
        return states

    def length_logits(self, source):
        return self.linear("decoder/length_head", source[0, 0])

    def decode(self, ids, source):
        states = self.decoder.bert.embeddings(ids[None])
        for index, layer in enumerate(self.decoder.bert.encoder.layer):
            name, states = f"decoder/adapters.{index}", layer(states)
            heads = [
                self.linear(f"{name}.{role}", given).unflatten(2, (2, -1)).transpose(1, 2)
                for role, given in (("query", states), ("key", source), ("value", source))
            ]
            context = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            states = self.norm(
                f"{name}.attention_norm", states + self.linear(f"{name}.output", context)
            )
            states = self.norm(f"{name}.norm", states + self.feed_forward(name, states))
        return self.decoder.cls(states)[0]

    def loss(self, record, key):
        """The row's summed loss, and its count of masks."""
        ids, source = self.tokenizer(record["target"])["input_ids"], self.encode(record["source"])
        words = tiny.shuffled_words(ids, [ids[0], ids[-1]], key, model=1)
        masked = words[: int(draws.uniform(key, 2, [1], model=1)[0] * len(words)) + 1]
        original, shown = torch.tensor(ids), torch.tensor(ids)
        shown[masked] = self.tokenizer.mask_token_id
        logits = self.decode(shown, source)[masked]
        loss = functional.cross_entropy(
            logits, original[masked], reduction="sum", label_smoothing=0.1
        )
        return loss - 0.1 * self.length_logits(source).log_softmax(0)[len(ids)], len(masked)

    @torch.no_grad()
    def translate(self, text, lengths=4, rounds=10):
        source, tokenizer, drafts = self.encode(text), self.tokenizer, []
        for count in (
            self.length_logits(source)[3 : LONGEST + 1].topk(lengths).indices + 1
        ).tolist():
            ids = torch.tensor([tokenizer.cls_token_id, *[0] * count, tokenizer.sep_token_id])
            sureness = dict.fromkeys(range(1, count + 1), 0.0)
            for done in range(rounds):
                masked = sorted(sureness, key=sureness.get)[: count * (rounds - done) // rounds]
                ids[masked] = tokenizer.mask_token_id
                scores = self.decode(ids, source).log_softmax(1)
                scores[:, tokenizer.all_special_ids] = -torch.inf
                for place in masked:
                    sureness[place], ids[place] = scores[place].max(0)
            drafts.append((sum(sureness.values()) / count, ids.tolist()))
        return tokenizer.decode(max(drafts)[1][1:-1], clean_up_tokenization_spaces=True)


@pytest.fixture(scope="module")
def reference(job):
    model = Abnet(job.parent, tiny.export(job))
    trainer = tiny.Trainer(model.weights)
    for step in range(1, tiny.STEPS + 1):
        rows = [model.loss(*row) for row in tiny.batch(RECORDS, pytorch.BATCH_SIZE, step)]
        trainer.step(sum(loss for loss, _ in rows) / sum(count for _, count in rows))
    return trainer


@pytest.fixture(scope="module")
def trained(job, out):
    folders = {"encoder": out / "model/encoder", "decoder": out / "model"}
    return Abnet(job.parent, {n: load_file(folders[n] / "model.safetensors") for n in SIDES})


def assert_trained_as(out, reference):
    """Only the adapters and the length head have gradients."""
    np.testing.assert_allclose(losses(out), reference.losses, pytorch.TOLERANCE)
    pytorch.assert_same_gradients(pytorch.first_gradients(out), reference.first_gradients)


def test_against_pytorch(out, reference):
    assert_trained_as(out, reference)


def test_each_text_stays_in_its_own_cloud(out):
    for cloud, own in (("source", "input_ids"), ("target", "decoder_input_ids")):
        (file,) = (out / "bundles" / cloud).rglob("train.safetensors")
        assert {name for name in load_file(file) if name.endswith("_ids")} == {own}
    plan = json.loads((out / "bundles/plan.json").read_text())
    revealed = [tensor["reveals"] for cloud in plan["clouds"] for tensor in cloud["receives"]]
    assert revealed
    assert "input_ids" not in json.dumps(revealed)


def test_the_scores_are_those_of_mask_predict(out, trained):
    outputs = [trained.translate(record["source"]) for record in RECORDS]
    references = [[record["target"] for record in RECORDS]]
    scores = json.loads((out / "summary.json").read_text())["eval"]
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, references).score)
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, references).score)


def test_sides_of_unequal_length_are_refused(job, tmp_path):
    (short := tmp_path / "short.txt").write_text("the film\n" * (len(RECORDS) - 1))
    result = nebula("plan", job, f"--set=data.target.train={short}", status=2)
    assert f"{len(RECORDS) - 1}" in result.stderr
    assert f"{len(RECORDS)}" in result.stderr


@pytest.mark.soak
def test_one_cloud_trains_the_same(job, reference, tmp_path):
    nebula("train", write_abnet(job.parent, "one.toml", lambda _: "all"), "--out", tmp_path)
    assert_trained_as(tmp_path, reference)


@pytest.mark.soak
def test_each_cloud_prepares_its_own_text(job, reference, tmp_path):
    manifests = []
    for side in SIDES.values():
        nebula("prepare", job, "--cloud", side, "--out", tmp_path / side)
        manifests.append(f"--set=data.{side}.prepared={tmp_path / side}")
    nebula("train", job, "--out", tmp_path / "out", *manifests)
    assert_trained_as(tmp_path / "out", reference)


@pytest.mark.soak
def test_the_published_codecs_train(job, reference, tmp_path):
    codecs = settings({"link.0.forward": "fp16(svd(0.6))", "link.0.backward": "int8"})
    nebula("train", job, "--out", tmp_path, *codecs)
    assert losses(tmp_path) != pytest.approx(reference.losses, rel=1e-6)
    assert losses(tmp_path) == pytest.approx(reference.losses, rel=0.02)


@pytest.mark.soak
def test_eval_and_predict(job, out, trained):
    reported = json.loads((out / "summary.json").read_text())["eval"]
    scores = json.loads(nebula("eval", job, out, "--json").stdout)
    assert scores["chrf"] == pytest.approx(reported["chrf"])
    assert scores["loss"] == pytest.approx(reported["loss"], rel=0.1)  # The masks are others.

    file = job.parent / "source.txt"
    printed = nebula("predict", job, out, "--input", file, "--beams=2", "--rounds=3").stdout
    expected = [{"text": trained.translate(record["source"], 2, 3)} for record in RECORDS]
    assert list(map(json.loads, printed.splitlines())) == expected
    refusal = nebula("predict", job, out, "--text=a", "--temperature=1", status=2).stderr
    assert "--temperature applies only to the tasks causal-lm and seq2seq" in refusal
