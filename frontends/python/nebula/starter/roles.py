"""Chooses a task, and the columns that hold its text and label."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nebula.chat import formats
from nebula.data.columns import INPUT_COLUMNS, Columns
from nebula.data.records import column_key, parse_number, quote, quote_all
from nebula.data.tokenizer import Tokenizer
from nebula.errors import InputError
from nebula.job import Data
from nebula.starter.survey import Column, survey
from nebula.tasks import TASKS
from nebula.tasks.embedding import RETRIEVAL_PAIRS
from nebula.tasks.multi_label import listed

_LABEL_TASKS = ("token-classification", "multi-label", "classification", "regression")
_ENCODER_TASKS = ("embedding", "question-answering", *_LABEL_TASKS)
_DECODER_TASKS = ("preference", "embedding", "causal-lm", *_LABEL_TASKS)
_MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class Roles:
    task: str
    columns: Columns
    by_name: bool  # or else by what the columns hold
    reason: str
    unused: Sequence[str]


def tasks_of(tokenizer: Tokenizer) -> Sequence[str]:
    """The tasks that suit a model, the more particular first."""
    config = tokenizer.config
    if getattr(config, "is_encoder_decoder", False):
        return ["seq2seq"]
    heads = getattr(config, "architectures", None) or ()
    if tokenizer.hf.mask_token_id is None or any(head.endswith("CausalLM") for head in heads):
        return _DECODER_TASKS
    return [*_ENCODER_TASKS, "masked-lm"]


def choose(data: Data, tasks: Sequence[str], *, is_embedder: bool = False) -> Roles:
    """Keeps to the columns that `data` names. `is_embedder` says what the model was made for."""
    path, named = data.train[0], [*(data.text or ()), *filter(None, [data.label])]
    usual = [name for task in TASKS.values() for c in task.usual_columns for name in c.names]
    table = _Table(survey(data, set(map(column_key, [*named, *usual]))), data)
    for name in named:
        if table.find(name) is None:
            raise InputError(f"{path} has no column {quote(name)}; it has {quote_all(table.names)}")
    if found := _paired_roles(table, tasks, is_embedder=is_embedder):
        return found
    others = [task for task in tasks if not TASKS[task].further_columns]
    for task, columns, by_name in table.candidates(others) if others else ():
        if reason := _why(task, columns, table, is_forced=len(tasks) == 1):
            if not by_name and not named:
                _check_header(path, table, columns)
            if not by_name and (rivals := table.rivals(columns)):
                raise InputError(
                    f"{path}: each of {quote_all(rivals)} could be the label; name one with --label"
                )
            if task == "causal-lm" and not data.text:
                columns = _with_passage(columns, table)
            unused = [name for name in table.names if not _is_read(name, task, columns)]
            if not data.text:
                _check_nothing_is_left_out(path, task, columns, [table[name] for name in unused])
            return Roles(task, columns, by_name, reason, unused)
    wish = f"for {tasks[0]}" if len(tasks) == 1 else "to train on"
    raise InputError(
        f"{path}: cannot tell which columns {wish}; it has {quote_all(table.names)}. "
        "Name them with --text and --label, and the task with --task"
    )


class _Table:
    def __init__(self, columns: Sequence[Column], named: Data) -> None:
        self._columns = {column_key(column.name): column for column in columns}
        self._named = named
        self.names = [column.name for column in columns]

    def find(self, name: str) -> Column | None:
        return self._columns.get(column_key(name))

    def __getitem__(self, name: str) -> Column:
        return self._columns[column_key(name)]

    def candidates(self, tasks: Sequence[str]) -> Iterator[tuple[str, Columns, bool]]:
        """Labels come before none, and usual names before what a column seems to hold."""
        usual = [(task, choice) for task in tasks for choice in TASKS[task].usual_columns]
        present = [(task, found) for task, choice in usual if (found := self.present(choice))]
        yield from ((task, found, True) for task, found in present if found.label)
        yield from ((task, found, True) for task, found in present if self._is_chat(found))
        text = self._text(tasks)
        for label in self._labels(text) if text else ():
            for task in tasks:
                if any(c.label and len(c.text) == len(text) for c in TASKS[task].usual_columns):
                    yield task, Columns(text, label), False
        yield from ((task, found, True) for task, found in present if not found.label)
        if len(text) == 1 and not self._named.label:
            bare = dict.fromkeys(task for task, choice in usual if not choice.label)
            yield from ((task, Columns(text), False) for task in bare)

    def two_texts(self) -> Columns | None:
        """Those that the user names, or a table's only columns."""
        columns = list(self._columns.values())
        if len(self._named.text or ()) == 2:
            columns = [self[name] for name in self._named.text or ()]
        elif self._named.text or not all(
            column.is_prose and not column.repeats for column in columns
        ):
            return None
        return (
            Columns(tuple(column.name for column in columns), self._named.label)
            if len(columns) == 2
            else None
        )

    def rivals(self, columns: Columns) -> list[str]:
        """The columns that are as likely a label as the chosen one, if there are others."""
        if not columns.label or not self[columns.label].repeats:
            return []
        merit = _merit(self[columns.label])
        alike = [name for name in self._labels(columns.text) if _merit(self[name]) == merit]
        return alike[::-1] if len(alike) > 1 else []

    def present(self, usual: Columns) -> Columns | None:
        """As the file spells them, with the user's choices in their places."""
        text, label = self._named.text or usual.text, self._named.label or usual.label
        if len(text) != len(usual.text) or bool(label) != bool(usual.label):
            return None
        names = Columns(tuple(text), label).names
        if not all(map(self.find, names)) or len(set(map(column_key, names))) < len(names):
            return None
        return Columns(tuple(self[name].name for name in text), label and self[label].name)

    def _is_chat(self, columns: Columns) -> bool:
        return not columns.label and self[columns.text[0]].is_nested

    def _text(self, tasks: Sequence[str]) -> tuple[str, ...]:
        if self._named.text:
            return tuple(self[name].name for name in self._named.text)
        taken = self._named.label and self[self._named.label]
        wordy = [c for c in self._columns.values() if c.letters >= 2 and c is not taken]
        for choice in (choice for task in tasks for choice in TASKS[task].usual_columns):
            if all(any(self.find(name) is column for column in wordy) for name in choice.text):
                return tuple(self[name].name for name in choice.text)
        if not wordy:
            return ()
        longest = max(wordy, key=lambda column: column.letters)
        if tasks[0] == "seq2seq":  # A source stands before its target, whichever is longer.
            longest = next(c for c in wordy if c is longest or (not c.repeats and c.mean_words > 2))
        return (longest.name,)

    def _labels(self, text: Sequence[str]) -> list[str]:
        """The likeliest first: a name that holds a usual one, then classes, then the last."""
        if self._named.label:
            return [self[self._named.label].name]
        others = [c for c in self._columns.values() if c.name not in text and c.is_filled]
        likely = [c for c in others if c.repeats or c.has_fractions or c.letters >= 2]
        likely = [c for c in likely if not c.is_dated]
        return [column.name for column in sorted(likely, key=_merit)][::-1]


def _paired_roles(table: _Table, tasks: Sequence[str], *, is_embedder: bool) -> Roles | None:
    """For the tasks that compare a row's texts with each other."""
    is_forced = len(tasks) == 1

    def first(task: str) -> Columns | None:
        found = map(table.present, TASKS[task].usual_columns if task in tasks else ())
        return next(filter(None, found), None)

    def roles(task: str, columns: Columns, by_name: bool, reason: str) -> Roles:
        return Roles(
            task,
            columns,
            by_name,
            reason,
            [n for n in table.names if not _is_read(n, task, columns)],
        )

    if (columns := first("preference")) and (is_forced or table.find("rejected")):
        return roles("preference", columns, True, "each row has a chosen and a rejected reply")
    usual, is_meant = first("embedding"), is_forced or is_embedder
    if "embedding" not in tasks or not (columns := usual or table.two_texts()):
        return None
    if columns.label:
        label = table[columns.label]
        is_score = label.has_fractions or (label.numbers and column_key(label.name) != "label")
        suits, reason = is_forced or (is_embedder and is_score), "scores of how alike two texts are"
        return (
            roles("embedding", columns, bool(usual), f"{quote(label.name)} holds {reason}")
            if suits
            else None
        )
    found = roles("embedding", columns, bool(usual), "each row has two texts that belong together")
    is_named = tuple(map(column_key, columns.text)) in RETRIEVAL_PAIRS
    has_label = any(table[name].repeats or table[name].has_fractions for name in found.unused)
    return found if is_forced or is_named or (is_meant and not has_label) else None


def _merit(label: Column) -> tuple[bool, bool]:
    usual = {
        c.label
        for task in TASKS.values()
        if not task.further_columns
        for c in task.usual_columns
        if c.label
    }
    return column_key(label.name).endswith(tuple(usual)), label.repeats


def _why(task: str, columns: Columns, table: _Table, *, is_forced: bool) -> str | None:
    """What speaks for the task, if the label's values suit it at all."""
    text = table[columns.text[0]]
    if not columns.label:
        return "the rows are conversations" if text.is_nested else "the text has no labels"
    label = table[columns.label]
    is_usual = any(c.label == column_key(label.name) for c in TASKS[task].usual_columns)
    match task:
        case "token-classification":
            suits, holds = _tags_each_word(text, label), "a tag for each word"
        case "multi-label":
            suits, holds = _lists_classes(label), "any number of classes for each row"
        case "classification":
            is_many = label.distinct > _MOST_NUMBERED_CLASSES
            is_score = label.has_fractions or (is_many and not (is_usual and label.repeats))
            is_class = label.repeats or (is_usual and label.mean_words < 3)
            suits, holds = is_class and not (label.numbers and is_score), "classes"
        case "regression":
            suits, holds = bool(label.numbers), "numbers"
        case "question-answering":
            suits, holds = is_usual, "answers to questions on a passage"
        case "causal-lm":
            is_instruction = is_usual and column_key(text.name) in ("instruction", "prompt")
            suits = is_instruction or not (label.repeats or label.numbers)
            holds = "completions of a prompt"
            suits = (
                suits and not _tags_each_word(text, label) and (is_usual or label.mean_words > 2)
            )
        case _:
            suits, holds = True, "the text to produce"
    return f"{quote(label.name)} holds {holds}" if suits or is_forced else None


def _lists_classes(label: Column) -> bool:
    """Names recur in more than one company, which "Smith, John" or "1,5" would not."""
    try:
        lists = [frozenset(it.text().casefold() for it in listed(cell)) for cell in label.cells]
    except InputError:
        return False
    names = Counter(name for names in lists for name in names)
    companies = Counter(name for names in set(lists) for name in names)
    is_list = label.is_nested or (
        not label.numbers and 2 * sum(n > 1 for n in companies.values()) > len(names)
    )
    return is_list and any(len(names) > 1 for names in lists) and 2 * len(names) <= names.total()


def _tags_each_word(text: Column, label: Column) -> bool:
    try:
        pairs = [(a.items(), b.items()) for a, b in zip(text.cells, label.cells, strict=True)]
    except InputError:
        return False
    return sum(len(words) == len(tags) for words, tags in pairs) >= 0.9 * len(pairs) and any(
        len(tags) > 1 for _, tags in pairs
    )


def _with_passage(columns: Columns, table: _Table) -> Columns:
    """A job that names its text gets only those columns, so a prompt's passage must be one."""
    if len(columns.text) == 1 and column_key(columns.text[0]) in formats.PROMPT_COLUMNS:
        for passage in filter(None, map(table.find, formats.PASSAGE_COLUMNS)):
            if columns.label not in (None, passage.name):
                return Columns((*columns.text, passage.name), columns.label)
    return columns


def _is_read(name: str, task: str, columns: Columns) -> bool:
    """A member such as `answers.text` is read with its object, and the other way round."""
    key, read = column_key(name), set(map(column_key, columns.names))
    read |= set((*formats.COLUMNS, *formats.MESSAGE_COLUMNS) if TASKS[task].takes_chat else ())
    read |= set(TASKS[task].further_columns)
    return key.partition(".")[0] in read or any(f"{r}.".startswith(f"{key}.") for r in read)


def _check_nothing_is_left_out(
    path: Path, task: str, columns: Columns, unused: Sequence[Column]
) -> None:
    """A label may depend on any text in its row, and only the user knows whether it does."""
    if not columns.label or task == "token-classification":
        return
    is_single = len(columns.text) == 1
    left = [
        column.name
        for column in unused
        if column.letters
        and (column_key(column.name) in INPUT_COLUMNS or (is_single and column.is_prose))
    ]
    if not left:
        return
    chosen = shlex.join(word for name in columns.text for word in ("--text", name))
    remedy = "join them into one column"
    if is_single and any(len(choice.text) == 2 for choice in TASKS[task].usual_columns):
        remedy = f"give {chosen} --text {shlex.quote(left[0])} to use both"
    raise InputError(
        f"{path}: {quote(columns.label)} may depend on {quote_all(left)} as well as on "
        f"{quote_all(columns.text)}; {remedy}, or give {chosen} to use that alone"
    )


def _check_header(path: Path, table: _Table, columns: Columns) -> None:
    """No usual name vouches for the header, so it may be a title or the first row."""
    label = table[columns.label] if columns.label else None
    if label and (label.name in label.values or parse_number(label.name) is not None):
        raise InputError(
            f"{path}: the first line ({quote_all(table.names)}) looks like data; "
            'put a line above it that names the columns, such as "text" and "label"'
        )
    if not label:
        raise InputError(
            f"{path}: cannot find both a text and a label among {quote_all(table.names)}; "
            "name them with --text and --label, or give --text alone to train a language model"
        )
