"""Finds the classes of a job's rows, and picks the rows that a task can learn from."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from nebula.chat import formats
from nebula.data.classes import NUMERIC_MARKS, Classes
from nebula.data.columns import INPUT_COLUMNS, Row
from nebula.data.labels import find_classes
from nebula.data.records import Cell, NamedClass, column_key, parse_number, quote, texts_in
from nebula.data.tally import Event
from nebula.data.unknown_tokens import UnknownTokens
from nebula.errors import InputError
from nebula.tasks import featurizer_of
from nebula.tasks.causal_lm import CausalLm
from nebula.tasks.multi_label import MultiLabel
from nebula.tasks.question_answering import QuestionAnswering
from nebula.tasks.sentences import Regression
from nebula.tasks.task import Featurizer, Setup, Task
from nebula.tasks.token_classification import TokenClassification


def has_labels(task: Featurizer) -> bool:
    """Whether it learns classes or scores, and not text."""
    return "label_names" in task.options or isinstance(task, Regression)


def learnable(rows: Iterable[Row], setup: Setup) -> Iterator[Row]:
    """Those that are neither empty nor broken."""
    task = featurizer_of(setup.job)
    return (row for row in rows if not task.is_empty(row) and not _fault(row, setup))


def training_classes(rows: Iterable[Row], setup: Setup, evaluation: Iterable[Row] = ()) -> Classes:
    """A task without classes gets none, but still the marks of rows without a label."""
    job, task = setup.job, featurizer_of(setup.job)
    rows = learnable(rows, setup)
    if "label_names" in task.options:
        cells = (cell for row in rows for cell in task.class_cells(row))
        are_tags = isinstance(task, TokenClassification)
        return find_classes(cells, job, setup.tokenizer.class_names, setup.tally, are_tags=are_tags)
    if isinstance(task, Regression) and job.data.unlabelled is None:
        _check_scores(row.label for row in itertools.chain(rows, evaluation))
    return Classes([], unlabelled=job.data.unlabelled)


def trained_classes(training_rows: Iterable[Row], setup: Setup) -> Classes:
    """The classes of a trained model, with the meaning that numbers had in its training data."""
    data, task, names = setup.job.data, featurizer_of(setup.job), setup.classes.names
    numbering: Sequence[str] = data.label_names or ()
    if names and not numbering:
        try:
            first = next(cell for row in training_rows for cell in task.class_cells(row)).value
        except (InputError, OSError, StopIteration):  # the training files may be elsewhere
            first = None
        if isinstance(first, NamedClass):
            numbering = first.names
        elif parse_number(str(first)) is not None:
            numbering = names
    return Classes(names, numbering=numbering, unlabelled=data.unlabelled)


def usable_rows(rows: Iterable[Row], setup: Setup) -> Iterator[Row]:
    """Counts the others, and the rows of which the tokenizer loses some text."""
    task = featurizer_of(setup.job)
    in_texts, in_labels = (UnknownTokens(setup.tokenizer, target=side) for side in (False, True))
    label_is_text = isinstance(task, Task) and task.generates
    takes_lists = isinstance(task, TokenClassification)
    for row in rows:
        if not setup.job.data.text and not task.further_columns:
            _check_no_column_is_dropped(row, is_causal=isinstance(task, CausalLm))
        if task.is_empty(row):
            setup.tally.count(Event.EMPTY, row.place)
        elif setup.classes.is_unlabelled(row.label):
            setup.tally.count(Event.UNLABELLED, row.place, row.label.text())
        elif fault := _fault(row, setup):
            setup.tally.broken.meet(row.place, f"column {quote(row.label.column)} {fault}")
        else:
            texts = [c.holding(c.structure()) if takes_lists else c for c in row.text]
            lost = [in_texts.find(cell) for cell in texts]
            lost += [in_labels.find(row.label)] if label_is_text else []
            if stretch := next(filter(None, lost), None):
                setup.tally.count(Event.UNKNOWN_TOKENS, row.place, stretch)
            yield row
    in_texts.check()
    in_labels.check()


def counting_unknown_tokens(rows: Iterable[Row], setup: Setup) -> Iterator[Row]:
    """For predictions, where every row gets its answer."""
    unknown = UnknownTokens(setup.tokenizer)
    for row in rows:
        if stretch := next(filter(None, map(unknown.find, row.text)), None):
            setup.tally.count(Event.UNKNOWN_TOKENS, row.place, stretch)
        yield row


def _check_no_column_is_dropped(row: Row, *, is_causal: bool) -> None:
    """By its name, a column may be part of what the row asks or, for a causal LM, its reply."""
    read = [*row.text, *(formats.passages(row) if is_causal else ())]
    if row.has_label_column and (is_causal or len(read) == 1):
        names = INPUT_COLUMNS
        remedy = (
            "name the text under [data]: both columns if the task takes a pair, "
            "one that joins them,"
        )
    elif is_causal and not formats.is_conversation(row):
        names, remedy = formats.REPLY_COLUMNS, "name it as label under [data],"
    else:
        return
    used = {column_key(cell.column) for cell in (*read, row.label)}
    for cell in map(row.cell, sorted(row.fields.keys() & names - used)):
        if cell.is_empty() or parse_number(str(cell.value)) is not None:
            continue
        # A prompt is often stored beside the parts that it was made of.
        whole = " ".join(texts_in([part.value for part in (*read, row.label)])) if is_causal else ""
        if any(part.strip() not in whole for part in texts_in(cell.structure())):
            own = quote(row.text[0].column)
            raise cell.error(
                f"seems to belong with {own}, but would be left out; {remedy} or "
                f"text = {own} to use that alone"
            )


def _fault(row: Row, setup: Setup) -> str | None:
    """What is wrong with its label, if skip_broken_rows leaves the row out for that."""
    if not (setup.job.data.skip_broken_rows and row.has_label_column):
        return None
    task = featurizer_of(setup.job)
    if row.label.is_empty():
        return None if isinstance(task, QuestionAnswering | MultiLabel) else "is empty"
    if isinstance(task, Regression) and not isinstance(row.label.value, NamedClass):
        return "holds no number" if parse_number(str(row.label.value)) is None else None
    return None


def _check_scores(cells: Iterable[Cell]) -> None:
    """Among scores that are otherwise never negative, -1 is likelier a mark than a score."""
    negative: dict[float, Cell] = {}
    highest = 0.0
    for cell in cells:
        score = parse_number(str(cell.value)) or 0
        highest = max(highest, score)
        if score < 0 and len(negative) < 2:
            negative.setdefault(score, cell)
    if len(negative) == 1:
        ((score, cell),) = negative.items()
        if score in NUMERIC_MARKS and highest != -score:
            raise cell.error(
                f"holds {quote(cell.value)}, the only negative score, which may mean that there "
                f"is none; under [data], set unlabelled = [{score:.0f}] to leave it out, or "
                "unlabelled = [] to learn it (`nebula init` takes --unlabelled)"
            )
