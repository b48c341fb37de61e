"""Each public format of conversations is read by its own rules."""

import csv
import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from nebula.errors import InputError

SCHEMA = {"name": "tide", "description": "High water", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": SCHEMA}
ARGUMENTS = {"port": "Oban"}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments, name="tide"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return say("assistant", None, tool_calls=[call])


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SYSTEM, ASK, ANSWER = say("system", "Be brief."), say("user", "When?"), say("assistant", "At 2.")
PLAIN = [SYSTEM, ASK, ANSWER]
WITH_CALL = [SYSTEM, ASK, calling(ARGUMENTS), say("tool", "14:00"), ANSWER]
CALL_TEXT = json.dumps({"name": "tide", "arguments": ARGUMENTS})
CALL_WRITTEN = f"<tool_call>\n{CALL_TEXT}\n</tool_call><|im_end|>"


@pytest.fixture
def qwen(model_with):
    return model_with("qwen2_5")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": PLAIN},
        {"conversation": PLAIN, "model": "a", "language": "b"},
        {"messages": json.dumps(PLAIN), "tools": "[]"},
        {"messages": [say("developer", "Be brief."), say("User", "When?"), ANSWER]},
        {"messages": [{**message, "tool_calls": None, "name": None} for message in PLAIN]},
        {"messages": [say(m["role"], [{"type": "text", "text": m["content"]}]) for m in PLAIN]},
        {"messages": [say(m["role"], [{"type": "text", "value": m["content"]}]) for m in PLAIN]},
        {"messages": [SYSTEM, ASK, say("assistant", None, refusal="At 2.")]},
        {"prompt": [SYSTEM, ASK], "completion": [ANSWER]},
        {"prompt": json.dumps([SYSTEM, ASK]), "completion": json.dumps([ANSWER])},
        {"prompt": [SYSTEM, ASK], "completion": "At 2."},
        {"prompt": [SYSTEM, ASK], "completion": PLAIN},
        {"system": "Be brief.", "prompt": "When?", "completion": [ASK, ANSWER]},
        {"prompt": [SYSTEM, ASK], "completion": ANSWER, "label": True},
        {"messages": [SYSTEM, say("prompter", "When?"), {**ANSWER, "tool_calls": math.nan}]},
        {"conversations": shared(("system", "Be brief."), ("human", "When?"), ("gpt", "At 2."))},
        {"system": "Be brief.", "conversations": shared(("human", "When?"), ("gpt", "At 2."))},
        {"system": "Be brief.", "instruction": "When?", "input": "", "output": "At 2."},
        {"system_prompt": "Be brief.", "question": "When?", "response": "At 2."},
    ],
)
def test_one_conversation_in_every_format(record, qwen, prepare):
    data = prepare(qwen, [record])
    assert data.texts == [data.tokenizer.apply_chat_template(PLAIN, tokenize=False)]
    assert data.learned == ["At 2.<|im_end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": WITH_CALL, "tools": [TOOL]},
        {"messages": WITH_CALL, "tools": json.dumps([TOOL])},
        {
            "messages": [SYSTEM, ASK, calling(json.dumps(ARGUMENTS)), *WITH_CALL[3:]],
            "tools": [TOOL],
        },
        {
            "messages": [
                *WITH_CALL[:2],
                say("assistant", "", tool_calls=[{"name": "tide", "args": ARGUMENTS}]),
                *WITH_CALL[3:],
            ],
            "tools": [TOOL],
        },
        {"prompt": WITH_CALL[:2], "completion": WITH_CALL[2:], "tools": [TOOL]},
        {
            "functions": [SCHEMA],
            "messages": [
                *WITH_CALL[:2],
                {"role": "assistant", "function_call": json.loads(CALL_TEXT)},
                say("function", "14:00", name="tide"),
                ANSWER,
            ],
        },
        {
            "system": "Be brief.",
            "tools": json.dumps([SCHEMA]),
            "conversations": shared(
                ("human", "When?"),
                ("function_call", CALL_TEXT),
                ("observation", "14:00"),
                ("gpt", "At 2."),
            ),
        },
    ],
)
def test_tools_and_calls_in_every_format(record, qwen, prepare):
    data = prepare(qwen, [record])
    assert data.texts == [data.tokenizer.apply_chat_template(WITH_CALL, [TOOL], tokenize=False)]
    assert data.learned == [CALL_WRITTEN, "At 2.<|im_end|>"]


@pytest.mark.parametrize("separator", [", ", "\n "])
def test_messages_as_pandas_writes_them(separator, qwen, prepare, tmp_path):
    with (tmp_path / "chat.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [f"[{separator.join(map(repr, PLAIN))}]"]])
    assert prepare(qwen, tmp_path / "chat.csv").shown == prepare(qwen, [{"messages": PLAIN}]).shown


def test_parquet_adds_no_null_arguments(qwen, prepare, tmp_path):
    records = [{"messages": [ASK, calling(arguments)]} for arguments in (ARGUMENTS, {"day": 1})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "chat.parquet")
    assert prepare(qwen, tmp_path / "chat.parquet").shown == prepare(qwen, records).shown


def test_a_completion_that_is_json_stays_text(qwen, prepare):
    answer = json.dumps([{"role": "user", "content": "x"}])
    data = prepare(qwen, [{"prompt": "List:", "completion": answer}])
    assert data.shown == [f"List:⟦ {answer}<|endoftext|>⟧"]


@pytest.mark.parametrize("weight", [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}])
def test_a_reply_of_weight_zero_is_context(weight, qwen, prepare):
    messages = [ASK, say("assistant", "At 9.", **weight), ASK, {**ANSWER, "weight": 1}]
    data = prepare(qwen, [{"messages": messages}])
    assert data.learned == ["At 2.<|im_end|>"]
    assert "At 9." in data.texts[0]


def test_replies_in_a_prompt_are_context(qwen, prepare):
    data = prepare(qwen, [{"prompt": [ASK, say("assistant", "Eh?"), ASK], "completion": [ANSWER]}])
    assert data.learned == ["At 2.<|im_end|>"]


def test_template_variables_come_from_the_row(model_with, prepare):
    record = {"messages": [ASK, ANSWER], "chat_template_kwargs": {"enable_thinking": False}}
    (shown,) = prepare(model_with("qwen3"), [record]).shown
    assert shown.endswith("<think>\n\n</think>\n\n⟦At 2.<|im_end|>⟧\n")


def test_alpaca_history_is_learned_with_or_without_a_template(qwen, model_with, prepare):
    record = {"system": "S", "history": [["Ferry?", "Yes."]], "instruction": "When?", "output": "2"}
    data = prepare(qwen, [record])
    messages = [say("system", "S"), say("user", "Ferry?"), say("assistant", "Yes."), ASK]
    assert data.turns[1][0] == data.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert data.learned == ["Yes.<|im_end|>", "2<|im_end|>"]
    plain = prepare(model_with(None), [record])
    assert plain.shown == ["S\n\nFerry?⟦ Yes.<|endoftext|>⟧When?⟦ 2<|endoftext|>⟧"]


@pytest.mark.parametrize(
    ("prompt", "passage", "label"),
    [
        ("instruction", "input", "output"),
        ("instruction", "context", "response"),
        ("question", "context", "answer"),
        ("prompt", "context", "completion"),
    ],
)
def test_a_passage_joins_the_prompt_where_there_is_one(prompt, passage, label, qwen, prepare):
    bare = {prompt: "When?", label: "2"}
    full = {**bare, passage: "It is at 2."}
    shown = ["When?\n\nIt is at 2.⟦ 2<|endoftext|>⟧", "When?⟦ 2<|endoftext|>⟧"]
    assert prepare(qwen, [full, bare]).shown == shown
    assert prepare(qwen, [bare] * 120 + [full]).shown[-1] == shown[0]


def test_a_passage_that_the_job_leaves_out_is_named(qwen, prepare, capsys):
    record = {"question": "When?", "context": "It is at 2.", "answer": "2"}
    data = prepare(qwen, [record] * 2, text=["question"], label="answer")
    assert data.texts[0] == "When? 2<|endoftext|>"
    assert capsys.readouterr().err.count('"context" of 0.jsonl is not part of the prompt') == 1


def test_prompts_beside_conversations_get_the_template_too(qwen, prepare, capsys):
    alpaca = [{"instruction": "When?", "output": "At 2."}] * 2
    data = prepare(qwen, alpaca, [{"messages": [ASK, ANSWER]}])
    assert data.shown == [data.shown[2]] * 3
    assert data.facts["form"] == "prompts-as-chat"
    said = capsys.readouterr().err
    assert "0.jsonl has 2 prompts" in said
    assert "1.jsonl has 1 conversation" in said


@pytest.mark.parametrize("fill", [{}, dict.fromkeys(["messages", "instruction", "output"])])
def test_one_file_may_join_several_forms(fill, qwen, prepare):
    records = [{"messages": [ASK, ANSWER]}, {"instruction": "When?", "output": "At 2."}]
    data = prepare(qwen, [fill | record for record in records])
    assert data.shown == [data.shown[0]] * 2


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"input": "When?", "output": "2"}, {}),
        ({"instruction": "When?", "answer": "2"}, {}),
        ({"prompt": "When?", "completion": "2"}, {"text": ["prompt"]}),
        ({"prompt": "When?", "question": "When", "completion": "2"}, {}),
    ],
)
def test_a_reply_is_found_beside_any_prompt(record, keys, qwen, prepare):
    assert prepare(qwen, [record], **keys).shown == ["When?⟦ 2<|endoftext|>⟧"]


def test_a_passage_that_the_prompt_holds_is_not_repeated(qwen, prepare):
    passage = "The ferry to Oban leaves at two on every day but Sunday."
    record = {"prompt": f"{passage} When?", "context": passage, "completion": "2"}
    assert prepare(qwen, [record]).texts[0].count(passage) == 1


def test_a_text_that_holds_its_reply_is_whole(qwen, prepare):
    data = prepare(qwen, [{"text": "When? At 2.", "response": "At 2."}])
    assert data.learned == ["When? At 2.<|endoftext|>"]


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"question": "When?", "choices": ["noon", "two"], "answer": "B"}, "choices"),
        ({"instruction": "Be brief.", "question": "When?", "answer": "2"}, "instruction"),
        ({"text": "When?", "completion": "At 2."}, "completion"),
        ({"messages": [ASK, ANSWER, ASK], "response": "At 3."}, "response"),
        ({"messages": [ASK, ANSWER, ASK], "chosen": ANSWER, "rejected": ANSWER}, "chosen"),
        ({"prompt": "When?", "completion": "Never.", "label": False}, "label"),
        ({"messages": [ASK, ANSWER], "kto_tag": False}, "kto_tag"),
        ({"messages": [ASK, ANSWER], "image": "ferry.jpg"}, "image"),
    ],
)
def test_a_column_that_changes_a_rows_meaning_is_not_passed_over(record, column, qwen, prepare):
    with pytest.raises(InputError, match=f'0.jsonl:1: column "{column}"'):
        prepare(qwen, [record])


def test_a_max_length_that_loses_most_replies_is_refused(qwen, prepare):
    long, short = ({"prompt": "who " * count, "completion": "a"} for count in (30, 1))
    assert prepare(qwen, [long, short], max_length=16).counts == {"no_labels": 1}
    with pytest.raises(InputError, match=r"most train rows are lost: 11 rows .* raise max_length"):
        prepare(qwen, [long] * 11 + [short], max_length=16)


def test_one_late_system_message_settles_the_form_of_all_rows(qwen, prepare):
    record = {"instruction": "When?", "output": "At 2."}
    data = prepare(qwen, [record] * 120 + [{**record, "system": "S"}])
    assert data.learned == ["At 2.<|im_end|>"] * 121


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([ASK], "no reply to learn from"),
        ([ASK, {**ANSWER, "weight": 0}], "no reply to learn from"),
        (["hello"], 'each needs a "role"'),
        ([ASK, say("assistant", None)], 'each needs a "role" and a "content"'),
        ([ASK, say("assistant", math.nan)], 'each needs a "role" and a "content"'),
        ([ASK, {**ANSWER, "weight": 0.5}], "a weight is 0 or 1"),
        ([ASK, say("bot", "a"), ASK, ANSWER], 'the role "bot"'),
        ([say("user", [{"type": "image_url", "image_url": {}}]), ANSWER], 'type "image_url"'),
        ([ASK, calling("{port: Oban")], "not a JSON object"),
        ([ASK, calling({}, name=None)], 'each needs a "name"'),
        ([ASK, calling({"port": "\ud83d"})], "surrogate"),
        ("[{'role': 'user', 'content': 'cut sho", "not a JSON list"),
    ],
)
def test_a_faulty_conversation_is_refused_at_its_line(messages, cause, qwen, prepare, tmp_path):
    path = tmp_path / "chat.jsonl"
    path.write_text("".join(json.dumps({"messages": m}) + "\n" for m in (PLAIN, messages)))
    with pytest.raises(InputError, match=f"chat.jsonl:2: .*{cause}"):
        prepare(qwen, path)
