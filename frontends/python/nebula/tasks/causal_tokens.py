"""The tokens and labels of each kind of row that a causal language model learns from."""

import bisect
import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from nebula.chat import formats
from nebula.chat.conversation import ASSISTANT, ChatError, Conversation
from nebula.chat.template import with_thinking
from nebula.chat.transcripts import Transcriber
from nebula.chat.typed_marks import SEAM
from nebula.data.columns import Row
from nebula.data.tally import Event
from nebula.data.tokenizer import without_marks
from nebula.data.writer import IGNORED
from nebula.tasks import long_text
from nebula.tasks.task import Setup, batches

Labelled = tuple[list[int], list[int]]  # tokens, and a label for each


class Documents:
    """Text between one start token and one end token, whether or not it has its own."""

    def __init__(self, setup: Setup) -> None:
        self._tokenizer, self._length = setup.tokenizer, setup.max_length
        before, after = long_text.frame(self._tokenizer)
        eos = self._tokenizer.eos_id
        self._start: list[int] = before["input_ids"]
        self._end: list[int] = after["input_ids"] or ([] if eos is None else [eos])
        self.stop_ids: set[int] = set()  # the token that has ended completions
        self._start_text = "".join(self._tokenizer.hf.convert_ids_to_tokens(self._start))
        self._end_text = "".join(self._tokenizer.hf.convert_ids_to_tokens(self._end))

    def packed(self, rows: Iterable[Row]) -> Iterator[list[int]]:
        """Joins all text and cuts it into full rows. A table's row or a text file is a document."""
        block: list[int] = []
        for ids, is_file in self._documents(rows):
            for token in ids:
                # A file's one start token would leave all rows but the first without.
                if is_file and not block and [token] != self._start[:1]:
                    block += self._start
                block.append(token)
                if len(block) == self._length:
                    yield block
                    block = []
        if len(block) > 1:
            yield block

    def prompt(self, row: Row) -> list[int]:
        """What the model continues, as in `completed`."""
        if formats.has_chat_columns(row):
            *history, (prompt, _) = _exchanges(formats.read(row), row)
        else:
            history, prompt = [], formats.joined(row.text)
        prompt = self._unstarted(prompt.rstrip("\n") if row.prose else prompt)
        earlier = self._labelled(history, sys.maxsize)[0] if history else self._start
        return earlier + self._tokenizer.tokens([prompt], special=False)[0].inputs["input_ids"]

    def completed(self, row: Row) -> Labelled:
        self.stop_ids.update(self._end[-1:])
        return self._labelled(_exchanges(formats.read_to_learn(row), row), self._length)

    def _labelled(self, exchanges: Sequence[tuple[str, str]], length: int) -> Labelled:
        """Only the first `length` tokens are sure to be right."""
        ids, labels = list(self._start), [IGNORED] * len(self._start)
        for prompt, completion in exchanges:
            prompt, completion = self._unstarted(prompt), self._unended(completion)
            # The space belongs to the completion, so that the model continues the bare prompt.
            is_spaced = not prompt[-1:].strip() or not completion[:1].strip()
            text = prompt + ("" if is_spaced else " ") + completion
            tokens = long_text.beginning(text, self._tokenizer, length)
            new = tokens.inputs["input_ids"]
            ids += new + self._end
            labels += _labels(text, new, tokens.offsets, [range(len(prompt), len(text))])
            labels += self._end
        return ids, labels

    def _documents(self, rows: Iterable[Row]) -> Iterator[tuple[Iterable[int], bool]]:
        for path, group in itertools.groupby(rows, lambda row: row.prose and row.place.path):
            if path:
                yield self._streamed(row.text[0].text() for row in group), True
                continue
            for batch in batches(group):
                texts = [formats.joined(row.text) for row in batch]
                short = [self._bare(text) for text in texts if len(text) <= long_text.STRETCH]
                encoded = iter(self._tokenizer.tokens(short, special=False) if short else ())
                for text in texts:
                    if len(text) > long_text.STRETCH:
                        yield self._streamed(iter([text])), False
                    else:
                        yield self._start + next(encoded).inputs["input_ids"] + self._end, False

    def _streamed(self, pieces: Iterator[str]) -> Iterator[int]:
        def bare() -> Iterator[str]:
            last = self._unstarted(next(pieces))
            for piece in pieces:
                yield last
                last = piece
            yield self._unended(last)

        ids = (token for token, _ in long_text.tokens_of(bare(), self._tokenizer))
        return itertools.chain(self._start, ids, self._end)

    def _bare(self, text: str) -> str:
        return self._unended(self._unstarted(text))

    def _unstarted(self, text: str) -> str:
        return without_marks(text, starts=[self._start_text])

    def _unended(self, text: str) -> str:
        return without_marks(text, ends=[self._end_text])


def _exchanges(conversation: Conversation, row: Row) -> list[tuple[str, str]]:
    """Each prompt with its completion: the history's first, and the system message in front."""
    if conversation.tools or any(message.calls for message in conversation.messages):
        raise row.place.error(
            "the row has tools, which only a chat template can write, and the model has none; "
            "use its instruction-tuned version"
        )
    exchanges = []
    waiting: list[str] = []
    for message in conversation.messages:
        if message.role == ASSISTANT and waiting:
            exchanges.append(("\n\n".join(waiting), message.verbatim or message.content))
            waiting = []
        else:
            waiting.append(message.content)
    return [*exchanges, ("\n\n".join(waiting), "")] if waiting else exchanges


class Conversations:
    """Rows that go through the chat template, which writes all special tokens itself."""

    def __init__(self, setup: Setup) -> None:
        self._tokenizer, self._tally = setup.tokenizer, setup.tally
        self._length = setup.max_length
        self._marks = set(self._tokenizer.hf.get_added_vocab().values())
        self._transcribers: dict[bool, Transcriber] = {}
        self.stop_ids: set[int] = set()  # the tokens that have ended replies
        self.stop_texts: set[str] = set()  # the closing marks that are not tokens
        self.thinking: Counter[bool | None] = Counter()  # the replies in each mode

    def prompt(self, row: Row, thinking: bool | None) -> list[int]:
        conversation = formats.read(row)
        if thinking is not None:
            conversation = with_thinking(conversation, thinking)
        with _placed(row):
            transcriber = self._transcriber(conversation)
            text = transcriber.prompt(conversation)
        return self._tokens(text, sys.maxsize)[0]

    def labelled(self, row: Row) -> Iterator[Labelled]:
        conversation = formats.read_to_learn(row)
        with _placed(row):
            result = self._transcriber(conversation).transcribe(conversation)
        self.thinking.update(result.thinking)
        if len(result.transcripts) > 1:
            self._tally.count(Event.REPLIES_APART, row.place)
        if not result.is_whole:
            self._tally.count(Event.REASONING_DROPPED, row.place)
        if SEAM in result.transcripts[-1].text:
            self._tally.count(Event.TYPED_MARKS, row.place)
        for transcript in result.transcripts:
            ids, offsets = self._tokens(transcript.text, self._length)
            for end in transcript.ends:
                if end <= offsets[-1][1]:
                    self.stop_ids |= {ids[bisect.bisect_left(offsets, (end,)) - 1]} & self._marks
            yield ids, _labels(transcript.text, ids, offsets, transcript.learned)

    def _tokens(self, text: str, length: int) -> tuple[list[int], list[tuple[int, int]]]:
        """All of them, or more than `length`. None spans a seam."""
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        start = 0
        for piece in text.split(SEAM):
            # Some tokenizers put a space before a text, so a later piece gets a line to follow.
            lead = "\n" if start else ""
            tokens = long_text.beginning(lead + piece, self._tokenizer, length + 2)
            for token, (first, end) in zip(tokens.inputs["input_ids"], tokens.offsets, strict=True):
                if end > len(lead) or not lead:
                    ids.append(token)
                    offsets.append((start + first - len(lead), start + end - len(lead)))
            if len(ids) > length:
                break
            start += len(piece) + len(SEAM)
        return ids, offsets

    def _transcriber(self, conversation: Conversation) -> Transcriber:
        with_tools = bool(conversation.tools)
        if with_tools not in self._transcribers:
            transcriber = Transcriber(self._tokenizer.hf, with_tools=with_tools)
            self._transcribers[with_tools] = transcriber
            closing = self._tokenizer.hf.encode(transcriber.closing, add_special_tokens=False)
            if closing and closing[-1] in self._marks:
                self.stop_ids.add(closing[-1])
            elif closing:
                self.stop_texts.add(transcriber.closing)
        return self._transcribers[with_tools]


@contextmanager
def _placed(row: Row) -> Iterator[None]:
    try:
        yield
    except ChatError as failure:
        raise row.place.error(f"the conversation {failure}") from None


def _labels(
    text: str, ids: Sequence[int], offsets: Sequence[tuple[int, int]], learned: Sequence[range]
) -> list[int]:
    """Labels each token that holds a learned character."""
    is_learned = bytearray(len(text))
    for span in learned:
        is_learned[span.start : span.stop] = b"\1" * len(span)
    labels = []
    for token, (start, end) in zip(ids, offsets, strict=True):
        piece = text[start:end]
        if piece.strip():  # a mark may swallow the white space beside it, which is not its own
            start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        # Tokenizers that trim offsets give a space none but its end.
        start = min(start, max(end - 1, 0))
        labels.append(token if any(is_learned[start:end]) else IGNORED)
    return labels
