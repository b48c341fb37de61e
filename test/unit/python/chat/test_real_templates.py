"""Under the templates of published models, exactly what the model writes has labels.

Two oracles say what that is, and neither compares renderings as Nebula does: each family's way of
writing a reply, spelled out here, and the masks that TRL's authors added to their own versions.
"""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import transformers

from nebula.errors import InputError

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up",
            "parameters": {
                "type": "object",
                "properties": {"place": {"type": "string", "description": "Where"}},
                "required": ["place"],
            },
        },
    }
    for name in ("tide", "weather")
]
BAR, LOW = "\uff5c", "\u2581"
DEEPSEEK_END = f"<{BAR}end{LOW}of{LOW}sentence{BAR}>"


@dataclass(frozen=True)
class Reply:
    words: str
    thought: str
    calls: list  # of (name, place, id)
    after_result: bool


def as_json(place):
    return json.dumps({"place": place}, ensure_ascii=False)


def hermes(reply):
    calls = [
        f'<tool_call>\n{{"name": "{name}", "arguments": {as_json(place)}}}\n</tool_call>'
        for name, place, _ in reply.calls
    ]
    return "\n".join(filter(None, [reply.words, *calls])) + "<|im_end|>"


def qwen3_5(reply):
    calls = "\n".join(
        f"<tool_call>\n<function={name}>\n<parameter=place>\n{place}\n</parameter>\n</function>\n"
        "</tool_call>"
        for name, place, _ in reply.calls
    )
    said = "\n\n".join(filter(None, [reply.words, calls]))
    return f"{reply.thought}\n</think>\n\n{said}<|im_end|>"


def llama(reply):
    calls = [f'{{"name": "{n}", "parameters": {as_json(place)}}}' for n, place, _ in reply.calls]
    return (calls[0] if calls else reply.words) + "<|eot_id|>"


def harmony(reply):
    thought = reply.thought and f"<|channel|>analysis<|message|>{reply.thought}<|end|>"
    start = thought and thought + "<|start|>assistant"
    for name, place, _ in reply.calls:
        channel = f" to=functions.{name}<|channel|>commentary json"
        return f"{start}{channel}<|message|>{as_json(place)}<|call|>"
    return f"{start}<|channel|>final<|message|>{reply.words}<|return|>"


def glm(reply):
    calls = [
        f"<tool_call>{name}\n<arg_key>place</arg_key>\n<arg_value>{place}</arg_value>\n</tool_call>"
        for name, place, _ in reply.calls
    ]
    lines = filter(None, [f"<think>{reply.thought}</think>", reply.words, *calls])
    return "\n" + "\n".join(lines) + ("<|observation|>" if calls else "<|user|>")


def mistral(reply):
    calls = [
        f'{{"name": "{name}", "arguments": {as_json(place)}, "id": "{id_}"}}'
        for name, place, id_ in reply.calls
    ]
    return (f"[TOOL_CALLS][{', '.join(calls)}]" if calls else reply.words) + "</s>"


def gemma4(reply):
    thought = reply.thought and f"<|channel>thought\n{reply.thought}\n<channel|>"
    calls = "".join(
        f'<|tool_call>call:{name}{{place:<|"|>{place}<|"|>}}<tool_call|>'
        for name, place, _ in reply.calls
    )
    return thought + (calls + "<|tool_response>" if calls else reply.words + "<turn|>")


@dataclass(frozen=True)
class Family:
    writes: Callable[[Reply], str]
    stops: set
    eos: str = "<|endoftext|>"
    most_calls: int = 0
    words_beside_calls: bool = False
    thinks: bool = False
    switch: str | None = None  # the variable that turns thinking on, where it is off by default


def closing_with(mark, **more):
    return Family(lambda reply: reply.words + mark, {mark}, **more)


def qwen(writes, **more):
    return Family(writes, {"<|im_end|>"}, most_calls=2, words_beside_calls=True, **more)


FAMILIES = {
    "qwen2_5": qwen(hermes),
    "qwen3": qwen(lambda r: f"<think>\n{r.thought}\n</think>\n\n{hermes(r)}", thinks=True),
    "qwen3_5_think": qwen(qwen3_5, thinks=True),
    "llama3_1": Family(llama, {"<|eot_id|>"}, most_calls=1),
    "llama3_2": Family(llama, {"<|eot_id|>"}, "<|eot_id|>", most_calls=1),
    "gemma3": closing_with("<end_of_turn>"),
    "gemma4": Family(
        gemma4, {"<turn|>", "<|tool_response>"}, most_calls=2, thinks=True, switch="enable_thinking"
    ),
    "phi3_5": closing_with("<|end|>"),
    "phi4_mini": closing_with("<|end|>"),
    "gptoss": Family(harmony, {"<|return|>", "<|call|>"}, "<|return|>", 1, thinks=True),
    "glm4moe": Family(
        glm, {"<|user|>", "<|observation|>"}, most_calls=2, words_beside_calls=True, thinks=True
    ),
    "deepseek_r1_distill": Family(
        lambda r: f"{r.thought}\n</think>\n\n{r.words}{DEEPSEEK_END}",
        {DEEPSEEK_END},
        DEEPSEEK_END,
        thinks=True,
    ),
    "deepseekv3_v6": Family(
        lambda r: (r.thought and r.thought + "</think>") + r.words + DEEPSEEK_END,
        {DEEPSEEK_END},
        DEEPSEEK_END,
        thinks=True,
        switch="thinking",
    ),
    "mistral_nemo": Family(mistral, {"</s>"}, "</s>", most_calls=2),
    "smollm2": closing_with("<|im_end|>", eos="<|im_end|>"),
}


def random_conversation(draw, family, marks):
    """Messages as transformers takes them, the same as a file may have them, and the replies."""
    messages, stored, replies = [], [], {}

    def text():
        said = [message["content"] for message in messages if message["content"]]
        hard = ["a", "s", "user", "assistant", "|", "<", "жук 猫", 'say "x"\n\nthen y']
        plain = " ".join(draw.choices(["the", "film", "was", "in", "paris"], k=draw.randint(1, 5)))
        return draw.choice([plain, draw.choice(hard), draw.choice([plain, *said]), quoting()])

    def quoting():
        return f"it ends with {draw.choice(marks)} here"

    def add(message, as_stored=None):
        messages.append(message)
        stored.append(as_stored or message)

    def reply(calls):
        words = text() if not calls or (family.words_beside_calls and draw.random() < 0.5) else ""
        thought = text() if family.thinks and draw.random() < 0.6 else ""
        message = {"role": "assistant", "content": words}
        if calls:
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": n, "arguments": {"place": p}}}
                for n, p, id_ in calls
            ]
        as_stored = json.loads(json.dumps(message))
        if thought:
            message["reasoning_content"] = thought
            key = draw.choice(["reasoning_content", "thinking", "content"])
            as_stored[key] = f"<think>{thought}</think>{words}" if key == "content" else thought
        if calls and draw.random() < 0.5:  # OpenAI's way
            as_stored["content"] = as_stored["content"] or None
            for call in as_stored["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if replies and draw.random() < 0.2:
            as_stored["weight"] = 0
        else:
            replies[len(messages)] = Reply(words, thought, calls, messages[-1]["role"] == "tool")
        add(message, as_stored)

    tools = TOOLS if family.most_calls and draw.random() < 0.6 else None
    if draw.random() < 0.5:
        add({"role": "system", "content": text()})
    for _ in range(draw.randint(1, 3)):
        add({"role": "user", "content": text()})
        while tools and draw.random() < 0.5:
            calls = [
                (draw.choice(["tide", "weather"]), text(), f"{draw.randrange(10**9):09}")
                for _ in range(draw.randint(1, family.most_calls))
            ]
            reply(calls)
            for name, _, id_ in calls:
                add({"role": "tool", "name": name, "tool_call_id": id_, "content": text()})
        reply([])
    return messages, {"messages": stored, "tools": tools}, replies


def undated(text):
    return re.sub(r"(Today Date|Current date): .*", "", text)


def check_family(name, seed, count, model_with, prepare):
    family, draw = FAMILIES[name], random.Random(seed)
    folder = model_with(name, family.eos)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # A template may take the marks of its own reasoning out of the text, or refuse them.
    marks = [m for m in sorted(tokenizer.get_added_vocab()) if not re.search("think|channel", m)]
    records, expected = [], []
    for _ in range(count):
        messages, record, replies = random_conversation(draw, family, marks)
        records.append(record)
        for index, reply in replies.items():
            mode = {family.switch: True} if family.switch and reply.thought else {}
            prompt = tokenizer.apply_chat_template(
                messages[:index],
                record["tools"],
                add_generation_prompt=True,
                tokenize=False,
                **mode,
            )
            expected.append((undated(prompt), family.writes(reply)))
    data = prepare(folder, records)
    assert [(undated(prompt), written) for prompt, written in data.turns] == expected
    assert data.stops == family.stops
    # A reply that quotes its closing mark must not stop there.
    stops = sum(label in data.facts["stop_ids"] for label in data.labels)
    assert stops == len(expected)
    assert set(data.counts) <= {"replies_apart", "typed_marks"}


@pytest.mark.parametrize("name", FAMILIES)
def test_labels_are_what_the_model_writes_after_its_own_prompt(name, model_with, prepare):
    check_family(name, 0, 20, model_with, prepare)


@pytest.mark.soak
@pytest.mark.parametrize("name", FAMILIES)
def test_many_more_conversations(name, model_with, prepare):
    check_family(name, 1, 300, model_with, prepare)


@pytest.mark.soak
def test_every_template_agrees_with_the_mask_of_trl(real_templates, model_with, prepare):
    """TRL's masks take in some of the opening, and the line break after the closing mark."""
    messages = [{"role": "user", "content": "who is a"}, {"role": "assistant", "content": "a"}]
    compared = []
    for name in sorted(n for n in real_templates if f"{n}_training" in real_templates):
        try:
            data = prepare(model_with(name), [{"messages": messages}])
        except InputError:
            assert re.match("idefics|llava|smolvlm", name)  # these read only lists of parts
            continue
        theirs = data.tokenizer.apply_chat_template(
            messages,
            chat_template=real_templates[f"{name}_training"],
            return_assistant_tokens_mask=True,
        )
        pairs = zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
        masked = data.tokenizer.decode([token for token, on in pairs if on]).strip()
        (learned,) = data.learned
        # TRL does not close a thought that the prompt opens, and labels Phi's final end token.
        learned = learned.strip().removeprefix("</think>").lstrip()
        masked = re.sub(r"(?<=<\|end\|>)\s*<\|endoftext\|>", "", masked)
        if not name.startswith("olmo3_instruct"):  # whose last closing mark TRL replaces
            compared.append((name, learned, masked))
    assert len(compared) > 90
    assert [c for c in compared if not c[2].endswith(c[1])] == []
