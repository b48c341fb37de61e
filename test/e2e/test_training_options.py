"""Several labels, weights of classes, decay, added tokens and adapters, each against PyTorch."""

import peft
import pytest
import torch
import transformers
from torch.nn import functional

import text_jobs
from harness import losses, nebula, read_lines
from nebula.tasks import trained
from text_tasks import random_records

pytestmark = pytest.mark.filterwarnings("ignore")


def classifier(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def logits(batch, *keys):
        texts = ([row[key] for row in batch] for key in keys)
        return model(**tokenizer(*texts, padding=True, return_tensors="pt")).logits

    return model, logits


def test_multi_label_with_weights(tmp_path):
    from sklearn.metrics import f1_score

    records, out = random_records("multi-label", 32, seed=0), tmp_path / "out"
    job = text_jobs.write(
        tmp_path, "multi-label", "bert", records, data={"class_weights": {"b": 3}}
    )
    reported = text_jobs.train(job, out)["eval"]

    def flags(batch):
        return torch.tensor([[name in row["labels"] for name in "abcd"] for row in batch]).float()

    model, logits = classifier(job.model.source)
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 3, 1, 1]))
    expected = text_jobs.losses_in_pytorch(
        model, lambda it: loss(logits(it, "text"), flags(it)), records
    )
    assert losses(out) == pytest.approx(expected, rel=1e-4)

    said = classifier(out / "model")[1](records[20:], "text") > 0
    for mean in ("micro", "macro"):
        assert reported[f"{mean}_f1"] == pytest.approx(
            f1_score(flags(records[20:]), said, average=mean)
        )
    assert reported == pytest.approx({"step": 10, **trained.evaluate(job, out)}, rel=1e-4)


def test_balanced_classes_and_the_decay_of_trainer(tmp_path):
    from sklearn.utils.class_weight import compute_class_weight

    records, out = random_records("classification", 32, seed=0), tmp_path / "out"
    train = {
        "weight_decay": 20,
        "decay_biases_and_norms": False,
        "keep_best": "matthews",
        "eval_every": 5,
    }
    job = text_jobs.write(
        tmp_path, "classification", "bert", records, data={"class_weights": "balanced"}, train=train
    )
    text_jobs.train(job, out)

    model, logits = classifier(job.model.source)

    def labels(batch):
        return torch.tensor([model.config.label2id[row["label"]] for row in batch])

    seen = labels(records[:20])
    weights = torch.tensor(
        compute_class_weight("balanced", classes=seen.unique().numpy(), y=seen.numpy())
    ).float()
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    groups = [
        {"params": [it], "weight_decay": 20 * (name in decayed)}
        for name, it in model.named_parameters()
    ]

    def loss_of(batch):
        return functional.cross_entropy(
            logits(batch, "premise", "hypothesis"), labels(batch), weights
        )

    assert losses(out) == pytest.approx(
        text_jobs.losses_in_pytorch(model, loss_of, records, groups), rel=1e-4
    )
    # The clouds' own scores are those that the predictions give.
    own = read_lines(out / "clouds/home/eval.jsonl")
    for ours, theirs in zip(own, read_lines(out / "eval.jsonl"), strict=True):
        assert "macro_f1" in ours
        assert ours == pytest.approx(theirs)


def test_an_adapter_of_peft_goes_on_training(tmp_path):
    records, out = random_records("causal-lm", 26, seed=0), tmp_path / "out"
    job = text_jobs.write(tmp_path, "causal-lm", "gpt2", records)
    base = transformers.AutoModelForCausalLM.from_pretrained(job.model.source)
    config = peft.LoraConfig(
        r=3,
        lora_alpha=5,
        use_rslora=True,
        target_modules=["c_attn", "c_fc"],
        modules_to_save=["ln_f"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(base, config).eval()
    base.transformer.ln_f.weight.data += 0.3
    model.save_pretrained(tmp_path / "adapter")
    job = job.overridden(["model.adapter=adapter"])
    reported = text_jobs.train(job, out)["eval"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        job.model.source, pad_token="<|endoftext|>"
    )

    def loss_of(batch):
        texts = [f"{row['prompt']} {row['completion']}{tokenizer.eos_token}" for row in batch]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        labels = inputs.input_ids.where(inputs.attention_mask == 1, -100)
        for own, row in zip(labels, batch, strict=True):
            own[: len(tokenizer.encode(row["prompt"]))] = -100
        return model(**inputs, labels=labels).loss

    assert losses(out) == pytest.approx(
        text_jobs.losses_in_pytorch(model, loss_of, records), rel=1e-4
    )
    assert trained.evaluate(job, out / "adapter")["loss"] == pytest.approx(
        reported["loss"], rel=1e-4
    )

    other = nebula(
        "plan", job.path, "--set=model.adapter=adapter", "--set=model.lora.rank=4", status=2
    )
    assert "has its own rank" in other.stderr


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_added_tokens_are_whole_and_train_beside_lora(tmp_path, family):
    task, column = {"gpt2": ("causal-lm", "completion"), "bert": ("regression", "text")}[family]
    records = [it | {column: f"<tool> {it[column]}"} for it in random_records(task, 26, seed=0)]
    model = {"special_tokens": ["<tool>", "<end>"], "lora": {"rank": 2}}
    job, out = text_jobs.write(tmp_path, task, family, records, model=model), tmp_path / "out"
    reported = text_jobs.train(job, out)["eval"]

    old = len(transformers.AutoTokenizer.from_pretrained(job.model.source))
    start = transformers.AutoModel.from_pretrained(job.model.source).get_input_embeddings().weight
    table = transformers.AutoModel.from_pretrained(out / "model").get_input_embeddings().weight
    assert len(table) == old + 2
    assert 0 < (table[old] - start.mean(0)).abs().max() < 0.01
    for folder in (out / "model", out / "adapter"):
        assert old in transformers.AutoTokenizer.from_pretrained(folder).encode("a <tool>")
        assert trained.evaluate(job, folder)["loss"] == pytest.approx(reported["loss"], rel=1e-4)

    without = [f"--set=model.adapter={out / 'adapter'}", "--set=model.special_tokens=[]"]
    without.append("--set=model.lora=")
    assert '["<tool>", "<end>"]' in nebula("plan", job.path, *without, status=2).stderr
