"""Tiny random models with real tokenizers, and seeded data for each task. Nothing is fetched."""

import json
import random
import string
from pathlib import Path

from nebula.job import Data, Job, Model, Train

WORDS = ["the", "a", "film", "city", "was", "is", "good", "bad", "in", "paris", "anna", "who"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
POSITIONS = 64


def write_description(family, folder):
    """Writes a configuration and tokenizer, which is all that preparing data needs."""
    config, tokenizer = {"bert": _bert, "gpt2": _gpt2, "t5": _t5}[family]()
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_model(folder, task, **head):
    """Adds random weights, with the task's head, to a description."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, **head)
    getattr(transformers, task.auto_class).from_config(config).save_pretrained(folder)
    return folder


def _bert():
    import transformers

    letters = [*string.ascii_lowercase, *string.digits, *"жук猫"]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters, *string.punctuation]
    pieces = dict.fromkeys([*pieces, *(f"##{letter}" for letter in letters)])
    tokenizer = transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)})
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=POSITIONS,
        initializer_range=0.2,
    )
    return config, tokenizer


def _gpt2():
    import tokenizers
    import transformers

    trained = tokenizers.ByteLevelBPETokenizer()
    text = [" ".join(WORDS * 2), *WORDS]
    trained.train_from_iterator(text, min_frequency=1, special_tokens=["<|endoftext|>"])
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = transformers.GPT2Tokenizer(vocab=model["vocab"], merges=merges)
    tokenizer.chat_template = CHAT_TEMPLATE
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_embd=16,
        n_layer=2,
        n_head=2,
        n_positions=POSITIONS,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.2,
    )
    return config, tokenizer


def _t5():
    import transformers

    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS), *string.ascii_letters]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    config = transformers.T5Config(
        vocab_size=len(tokenizer),
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return config, tokenizer


FAMILY_OF_TASK = {
    "classification": "bert",
    "regression": "bert",
    "token-classification": "bert",
    "question-answering": "bert",
    "masked-lm": "bert",
    "causal-lm": "gpt2",
    "seq2seq": "t5",
}


def random_records(task, count, seed):
    """Rows of unequal length under the task's usual column names; some exceed 16 tokens."""
    draw = random.Random(seed)

    def words(most=18):
        return draw.choices([*WORDS, "nebula"], k=draw.randint(2, most))

    def text(most=18):
        return " ".join(words(most))

    def tagged():
        tokens = words()
        return {"tokens": tokens, "tags": draw.choices(["O", "B-PER", "I-PER"], k=len(tokens))}

    def question():
        passage = words()
        return {"question": text(3), "context": " ".join(passage), "answer": draw.choice(passage)}

    make = {
        "classification": lambda: {
            "premise": text(8),
            "hypothesis": text(8),
            "label": draw.choice(["yes", "no", "maybe"]),
        },
        "regression": lambda: {"text": text(), "score": round(draw.uniform(0, 5), 2)},
        "token-classification": tagged,
        "question-answering": question,
        "masked-lm": lambda: {"text": text()},
        "causal-lm": lambda: {"prompt": text(4), "completion": text(12)},
        "multi-label": lambda: {"text": text(), "labels": draw.sample("abcd", draw.randint(0, 3))},
        "preference": lambda: {
            "prompt": text(4),
            "chosen": f" {text(9)}",
            "rejected": f" {text(9)}",
        },
        "embedding": lambda: {"anchor": text(5), "positive": text(12), "negative": text(9)},
        "seq2seq": lambda: {"source": text(), "target": text(9)},
    }[task]
    return [make() for _ in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_job(source, task, train, evaluation=None, **data):
    """A job as neb-compile would print it, for tests that need no compiler."""
    files = {"train": [train], "eval": [evaluation] if evaluation else []}
    model = Model(str(source), task)
    return Job(Path("job.toml"), model, Data(**files, **data), Train(batch_size=8))
