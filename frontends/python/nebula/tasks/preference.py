"""Direct preference optimisation (Rafailov et al. 2023), with the sigmoid loss as TRL has it.

The reference is the model that the run starts from. The clouds note its log-probabilities before
the first step, so no cloud holds a second model.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nebula.chat import formats
from nebula.data.columns import Columns, Row
from nebula.data.manifest import Manifest
from nebula.data.records import column_key, quote
from nebula.data.tally import Event
from nebula.data.tokenizer import Tokenizer
from nebula.data.writer import IGNORED, TensorLayout
from nebula.job import Job
from nebula.tasks.causal_forms import Form, form_of
from nebula.tasks.causal_lm import CausalLm, record_facts, with_passages
from nebula.tasks.causal_tokens import Conversations, Documents, Labelled
from nebula.tasks.own_loss import Marks, Measure, OwnLoss, Tensors
from nebula.tasks.task import Example, Scores, Setup

_SIDES = ("", "rejected_")  # what the names of the two replies' tensors start with
_TENSORS = ("input_ids", "attention_mask", "in_reply")


class Preference(CausalLm, OwnLoss):
    usual_columns = (
        *(Columns((prompt,), "chosen") for prompt in (*formats.PROMPT_COLUMNS, "input")),
        Columns(("chosen",)),  # Both replies then start with the prompt.
    )
    further_columns = ("rejected",)
    compares_with_start = True

    @property
    def prediction_columns(self) -> Sequence[Columns]:
        return CausalLm.usual_columns

    def graph_inputs(self, manifest: Manifest) -> dict[str, tuple[str, str | int]]:
        return {side + name: ("batch", "sequence") for side in _SIDES for name in _TENSORS}

    def graph_key(self, job: Job, manifest: Manifest) -> object:
        return job.task_key("model.beta")

    def measure(self, job: Job, data: Manifest, folder: Path | None = None) -> Measure:
        def measure(model: Any, inputs: Tensors, marks: Marks) -> Tensors:
            import torch
            from torch.nn import functional

            ids, mask, in_reply = (
                torch.stack([inputs[side + name] for side in _SIDES], 1).flatten(0, 1)
                for name in _TENSORS
            )
            logits = self.logits(model, {"input_ids": ids, "attention_mask": mask})
            labels = ids.masked_fill(in_reply == 0, IGNORED)
            following = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
            losses = functional.cross_entropy(logits.flatten(0, 1), following, reduction="none")
            chances = -losses.reshape(-1, 2, ids.shape[1]).sum(2)
            rewards = job.task_key("model.beta") * (chances - marks.at_start(chances))
            margin = rewards[:, 0] - rewards[:, 1]
            is_right = (margin > 0).float()
            return {"loss": functional.softplus(-margin), "margin": margin, "accuracy": is_right}

        return measure

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        one = {**super().layouts(tokenizer), "in_reply": TensorLayout("sequence")}
        return {side + name: one[name] for side in _SIDES for name in _TENSORS}

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        if "form" not in setup.facts:
            form = form_of(setup, self.usual_columns)
            setup.facts["form"] = (Form.PROMPTS if form is Form.TEXT else form).value
        documents, conversations = Documents(setup), Conversations(setup)

        def tokens(row: Row) -> Labelled:
            if formats.is_conversation(row) or Form(setup.facts["form"]).is_chat:
                *_, last = conversations.labelled(row)
                return last
            return documents.completed(row)

        for row in with_passages(rows, setup):
            with setup.tally.broken.catching():
                yield from self._example([*map(tokens, _both_replies(row, setup.job))], row, setup)
        record_facts(documents, conversations, setup)

    def _example(self, pair: Sequence[Labelled], row: Row, setup: Setup) -> Iterator[Example]:
        """All that follows the prompt counts, the chat template's last marks too."""
        starts = [
            next((i for i, it in enumerate(own) if it != IGNORED), len(own)) for _, own in pair
        ]
        start, longest = max(1, min(starts)), max(len(ids) for ids, _ in pair)
        chosen, rejected = (ids[: setup.max_length] for ids, _ in pair)
        if start >= setup.max_length or (longest > setup.max_length and chosen == rejected):
            setup.tally.count(Event.NO_LABELS, row.place)
            return
        if longest > setup.max_length:
            setup.tally.count(Event.TRUNCATED, row.place)
        tensors = {}
        for side, (ids, _) in zip(_SIDES, pair, strict=True):
            kept = ids[: setup.max_length]
            missing = min(longest, setup.max_length) - len(kept)
            tensors[side + "input_ids"] = kept + [setup.tokenizer.pad_id] * missing
            tensors[side + "attention_mask"] = [1] * len(kept) + [0] * missing
            tensors[side + "in_reply"] = [0] * start + [1] * len(kept[start:]) + [0] * missing
        yield Example(tensors)

    def loss_scores(self, loss: float) -> Scores:
        return {}


def _both_replies(row: Row, job: Job) -> list[Row]:
    """The row with the chosen reply as its label, and with the rejected one."""
    name = job.task_key("data.rejected")
    if column_key(name) not in row.fields:
        raise row.place.error(
            f"the record has no {quote(name)}; name that column as rejected under [data]"
        )
    replies = [row.label if row.has_label_column else row.text[0], row.cell(name)]
    prompt = row.text
    if all(map(formats.holds_messages, replies)):
        lists = [formats.message_list(cell) for cell in replies]
        # Many data sets have the prompt both as a text and at the start of each conversation.
        if shared := _common_start(*(messages[:-1] for messages in lists)):
            replies = [c.holding(it[len(shared) :]) for c, it in zip(replies, lists, strict=True)]
            has_own = row.has_label_column and formats.holds_messages(prompt[0])
            is_repeated = not has_own or formats.message_list(prompt[0]) == shared
            earlier = [] if is_repeated else formats.message_list(prompt[0])
            prompt = (replies[0].holding([*earlier, *shared]),)
    elif not row.has_label_column:
        texts = [cell.text() for cell in replies]
        # A prompt that ended within a word would get a space there.
        shared = "".join(re.findall(r"\s*\S+", _common_start(*texts) + "x")[:-1])
        prompt = (replies[0].holding(shared),)
        replies = [c.holding(it[len(shared) :]) for c, it in zip(replies, texts, strict=True)]
    if not row.has_label_column and (prompt is row.text or prompt[0].is_empty()):
        raise row.place.error("the two replies start with no common prompt; add a column for it")
    return [replace(row, text=prompt, label=reply) for reply in replies]


def _common_start(first: Any, second: Any) -> Any:
    same = (a == b for a, b in zip(first, second, strict=False))
    return first[: sum(itertools.takewhile(bool, same))]
