"""Preference tuning, against TRL's trainer."""

import json
import math

import pytest

import text_jobs
from harness import losses, nebula, read_lines
from nebula.tasks import preparation, trained
from text_tasks import random_records

RECORDS = random_records("preference", 29, seed=0)


def as_messages(record):
    def message(role, key):
        return [{"role": role, "content": record[key].strip()}]

    replies = {key: message("assistant", key) for key in ("chosen", "rejected")}
    return {"prompt": message("user", "prompt"), **replies}


def steps_of_trl(source, records, folder, beta):
    import datasets
    import trl

    config = trl.DPOConfig(
        folder,
        beta=beta,
        max_steps=text_jobs.STEPS,
        per_device_train_batch_size=text_jobs.BATCH_SIZE,
        learning_rate=text_jobs.RATE,
        train_sampling_strategy="sequential",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(records[:20])
    trainer = trl.DPOTrainer(str(source), args=config, train_dataset=rows)
    trainer.train()
    return trainer.state.log_history[: text_jobs.STEPS]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("clouds", "micro_batches", "form"),
    [
        (1, 1, dict),
        (2, 3, as_messages),
        pytest.param(2, 2, dict, marks=pytest.mark.soak),
        pytest.param(1, 6, as_messages, marks=pytest.mark.soak),
    ],
)
def test_steps_are_those_of_trl(tmp_path, clouds, micro_batches, form):
    records, out = list(map(form, RECORDS)), tmp_path / "out"
    train = {"micro_batches": micro_batches, "dropout": None}
    job = text_jobs.write(
        tmp_path,
        "preference",
        "gpt2",
        records,
        clouds=clouds,
        model={"beta": 0.2},
        train=train,
        data={"max_length": 64},
    )
    reported = text_jobs.train(job, out)["eval"]

    ours, theirs = (
        read_lines(out / "metrics.jsonl"),
        steps_of_trl(job.model.source, records, tmp_path, 0.2),
    )
    assert losses(out) == pytest.approx([step["loss"] for step in theirs], abs=1e-3)
    for name, theirs_name in (("margin", "rewards/margins"), ("accuracy", "rewards/accuracies")):
        # At the first step every margin is zero but for rounding.
        expected = [step[theirs_name] for step in theirs[1:]]
        assert [step[name] for step in ours[1:]] == pytest.approx(expected, abs=1e-3)
    assert read_lines(out / "eval.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert reported == pytest.approx({"step": 10, **trained.evaluate(job, out)}, abs=1e-4)


def test_a_resumed_run_keeps_the_reference_that_it_began_with(tmp_path):
    train = {"lr_schedule": "constant"}
    job = text_jobs.write(
        tmp_path, "preference", "gpt2", RECORDS, model={"lora": {"rank": 2}}, train=train
    )
    text_jobs.train(job, tmp_path / "whole")
    text_jobs.train(job.overridden(["train.steps=4"]), tmp_path / "parts")
    text_jobs.train(job, tmp_path / "parts")
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")

    # Each line of a conversation gets its answer.
    chat = ["predict", job.path, tmp_path / "whole", "--max-new-tokens=2", "--chat"]
    typed = nebula(*chat, input="who was anna\n\nthe film\n").stdout
    assert [json.loads(line).keys() for line in typed.splitlines()] == [{"text"}] * 2


def repeating_the_prompt(record):
    messages = as_messages(record)
    return {key: messages["prompt"] + messages[key] for key in ("chosen", "rejected")}


@pytest.mark.parametrize(
    ("plain", "other"),
    [
        (as_messages, repeating_the_prompt),
        (as_messages, lambda it: {"prompt": it["prompt"], **repeating_the_prompt(it)}),
        (dict, lambda it: {key: it["prompt"] + it[key] for key in ("chosen", "rejected")}),
    ],
)
def test_a_prompt_may_stand_within_the_replies(tmp_path, plain, other):
    records = [it for it in RECORDS if it["chosen"].split()[0] != it["rejected"].split()[0]]

    def tensors(form):
        job = text_jobs.write(tmp_path, "preference", "gpt2", list(map(form, records)))
        return preparation.prepare_cached(job).splits

    assert tensors(other) == tensors(plain)
