"""The kinds of rows that a causal language model learns from, and the form that they take."""

import itertools
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

from nebula.chat import formats
from nebula.data.columns import Columns, Row, RowReader
from nebula.tasks.task import Setup


class Kind(Enum):
    TEXT = "text"
    PROMPT = "prompt"
    CONVERSATION = "conversation"


class Form(Enum):
    """How a model was given its rows. It is stored with the model, so the values must stay."""

    TEXT = "text"
    PROMPTS = "prompts"  # as they are
    CHAT = "chat"
    PROMPTS_AS_CHAT = "prompts-as-chat"  # through the chat template, as users' messages

    @property
    def is_chat(self) -> bool:
        return self in (Form.CHAT, Form.PROMPTS_AS_CHAT)


def kind_of(row: Row) -> Kind:
    if formats.is_conversation(row):
        return Kind.CONVERSATION
    return Kind.PROMPT if row.has_label_column else Kind.TEXT


def form_of(setup: Setup, usual: Sequence[Columns]) -> Form:
    """If any row needs the chat template, all prompts get it, so that the model sees one form."""
    has_prompts = needs_template = False
    data = setup.job.data
    # `nebula eval` may run where the training files are not.
    for path in filter(Path.is_file, (*data.train, *data.eval)):
        rows = RowReader(setup.job, usual).rows([path])
        for row in itertools.takewhile(lambda row: not row.prose, rows):
            if row.text[0].is_empty():
                continue
            kind = kind_of(row)
            has_prompts |= kind is Kind.PROMPT
            needs_template |= kind is Kind.CONVERSATION
            needs_template |= kind is Kind.PROMPT and suits_template(row, setup)
            if has_prompts and needs_template:
                return Form.PROMPTS_AS_CHAT
    return Form.CHAT if needs_template else Form.PROMPTS if has_prompts else Form.TEXT


def suits_template(row: Row, setup: Setup) -> bool:
    return bool(setup.tokenizer.hf.chat_template) and formats.has_chat_columns(row)
