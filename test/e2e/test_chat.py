"""A base model that is tuned on conversations answers, and stops, wherever it is loaded."""

import json

import pytest
import transformers

from harness import nebula, topology, write_job
from nebula.tasks import TASKS
from text_tasks import write_description, write_model, write_records

# As in Qwen2.5's base models, turns do not close with the model's end token.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ASK = {"role": "user", "content": "who"}


@pytest.mark.soak
def test_a_base_model_learns_two_forms_as_one_and_stops_after_its_reply(tmp_path):
    source = write_description("gpt2", tmp_path / "start")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(["<user>", "<assistant>", "<done>"])
    tokenizer.save_pretrained(source)
    write_model(source, TASKS["causal-lm"], vocab_size=len(tokenizer))
    files = {
        tmp_path / "a.jsonl": {"messages": [ASK, {"role": "assistant", "content": "anna"}]},
        tmp_path / "b.jsonl": {"instruction": "city", "output": "paris"},
    }
    job = write_job(
        tmp_path / "job.toml",
        model={"source": source, "task": "causal-lm"},
        data={"train": [write_records(path, [record]).name for path, record in files.items()]},
        train={"steps": 80, "batch_size": 2, "learning_rate": 0.02, "dropout": False},
        **topology(1),
    )
    out = tmp_path / "out"
    nebula("train", job, "--out", out)

    inputs = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    (ids,) = model.generate(**inputs, max_new_tokens=9)
    assert tokenizer.decode(ids) == "<user>who<done>\n<assistant>anna<done>"
    assert json.loads(nebula("predict", job, out, "--text", "city").stdout) == {"text": "paris"}
