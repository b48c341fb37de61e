"""Finds the classes among the training labels, and refuses labels whose meaning is in doubt."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nebula.data.classes import USUAL_MARKS, Classes, class_key, spelling, tidy, whole_key
from nebula.data.records import Cell, NamedClass, parse_number, quote, quote_all
from nebula.data.tally import Tally
from nebula.data.writer import IGNORED
from nebula.job import Job
from nebula.models import hub

_MAX_CLASSES = 50_000
# Statistical offices commonly publish no count below this, as it could single someone out.
_FEWEST_ROWS_TO_NAME = 5
_TELLS_NOTHING = re.compile(r"-?\d{1,3}|true|false|yes|no")
_LIST = re.compile(r"""[\[({]\s*(['"].*['"]|[\d\s,]+),?\s*[\])}]|\[\]""", re.DOTALL)
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_HALF = re.compile(r"-?\d+,[05]")


@dataclass
class _Label:
    """All spellings of one label."""

    first: Cell
    spellings: Counter[str] = field(default_factory=Counter)

    @property
    def count(self) -> int:
        return self.spellings.total()

    @property
    def name(self) -> str:
        return tidy(self.spellings.most_common(1)[0][0])


_Labels = Mapping[str, _Label]  # by `class_key`


def find_classes(
    cells: Iterable[Cell], job: Job, model_names: Sequence[str], tally: Tally, *, are_tags: bool
) -> Classes:
    """The job's classes, or those of the file's schema, or else those that occur, sorted.

    If the model knows the same ones, its order holds.
    """
    listed, marks = job.data.label_names, job.data.unlabelled
    if listed and (len(listed) < 2 or len(set(listed)) < len(listed)):
        raise job.error("data.label_names", "list two or more classes, each once")
    labels, schema = _count(cells, Classes([], unlabelled=marks))
    declared = Classes(listed or schema, numbering=listed or schema)
    if marks is None:
        for mark in _marks(labels, declared, are_tags):
            # To the `datasets` library, which wrote the schema, -1 always means no label.
            if (schema and mark == "-1") or _is_no_class(mark, labels, declared, tally):
                del labels[mark]
    if listed:
        return Classes(listed, numbering=listed, unlabelled=marks)

    others = {key: label for key, label in labels.items() if declared.find(key) is None}
    if not are_tags:
        _check_one_class_a_row(others)
    _check_files_agree(others)
    _remark_on_spellings(others, tally)
    names = _fit_to_model([*schema, *_sorted_names(others)], model_names, job, tally)
    known = {class_key(name) for name in (*schema, *model_names)}
    rare = {
        index
        for index, key in enumerate(map(class_key, names))
        if key not in known
        and not _TELLS_NOTHING.fullmatch(key)
        and labels[key].count < _FEWEST_ROWS_TO_NAME
    }
    return Classes(names, numbering=schema, unlabelled=marks, rare=rare)


def _count(cells: Iterable[Cell], marked: Classes) -> tuple[dict[str, _Label], Sequence[str]]:
    """The labels that occur, and the class names of the first schema that has any."""
    counts: Counter[str] = Counter()
    first: dict[str, Cell] = {}
    schema: Sequence[str] = ()
    for cell in cells:
        if marked.is_unlabelled(cell):
            continue
        if not schema and isinstance(cell.value, NamedClass):
            schema = cell.value.names
        counts[text := spelling(cell)] += 1
        first.setdefault(text, cell)
        if len(counts) > _MAX_CLASSES:
            raise cell.error(f"has over {_MAX_CLASSES:,} different values; is it the label?")
    keys = {text: class_key(text) for text in counts}
    numbers = filter(None, map(parse_number, keys.values()))
    are_whole = all(number.is_integer() for number in numbers)
    labels: dict[str, _Label] = {}
    for text, key in keys.items():
        label = labels.setdefault(whole_key(key) if are_whole else key, _Label(first[text]))
        label.spellings[text] = counts[text]
    return labels, schema


def _marks(labels: _Labels, declared: Classes, are_tags: bool) -> list[str]:
    """The usual marks of a missing label that do not belong with the other labels."""
    found = [key for key in labels if key in USUAL_MARKS and declared.find(key) is None]
    rest = labels.keys() - found
    are_signs = are_tags or not all(any(map(str.isalnum, key)) for key in rest)
    is_signed = any((parse_number(key) or 0) < 0 for key in rest)

    def stands_out(mark: str) -> bool:
        return not (are_signs if parse_number(mark) is None else is_signed)

    return [mark for mark in found if declared.names or (len(rest) > 1 and stands_out(mark))]


def _is_no_class(mark: str, labels: _Labels, declared: Classes, tally: Tally) -> bool:
    """A mark is taken for one only if it is much rarer than any class, and fits no scale."""
    label, classes = labels[mark], labels.keys() - USUAL_MARKS
    if mark == str(IGNORED):
        return True
    is_rare = all(3 * label.count <= labels[key].count for key in classes)
    fits_scale = mark == "-1" and classes == {"0", "1"} and len(declared.names) != 2
    key = f"unlabelled = [{mark if parse_number(mark) else json.dumps(mark)}]"
    if is_rare and not fits_scale:
        return True
    if fits_scale and not is_rare and not declared.names:
        tally.remark(f"-1 is taken as a class; if it marks rows without a label, set {key}")
        return False
    as_class = "list it in label_names" if declared.names else "set unlabelled = []"
    raise label.first.error(
        f"has the label {quote(label.first.value)}, which may be a class or mean that there is "
        f"none; under [data], set {key} to leave it out, or {as_class} to learn it "
        "(`nebula init` takes --unlabelled)"
    )


def _check_one_class_a_row(labels: _Labels) -> None:
    """A table holds several labels as a printed list, or with a separator between them."""
    parts = {key: _SEPARATOR.split(label.name.casefold()) for key, label in labels.items()}
    leading = {names[0] for names in parts.values()}
    # Ratings such as 1 and 1,5 have a decimal comma.
    are_ratings = all(_HALF.fullmatch(x.name) for x in labels.values() if "," in x.name)
    for key, label in labels.items():
        names, words = set(parts[key]), set(key.split())
        is_joined = len(names) > 1 and names <= leading and not (are_ratings and "," in label.name)
        if is_joined or (len(words) > 1 and words <= labels.keys()) or _LIST.fullmatch(label.name):
            raise label.first.error(
                f"holds {quote(label.first.value)}, which looks like a list of labels, but a row "
                "can have only one class; if it is one, list all in label_names under [data], and "
                'if not, set task = "multi-label"'
            )


def _check_files_agree(labels: _Labels) -> None:
    """If one file numbers the classes that another names, each class would count twice."""
    numbers = [label.first for key, label in labels.items() if key.isdecimal()]
    names = [label.first for key, label in labels.items() if parse_number(key) is None]
    files = [{cell.place.path for cell in cells} for cells in (numbers, names)]
    if len(numbers) > 1 and len(names) > 1 and files[0].isdisjoint(files[1]):
        raise numbers[0].error(
            f"numbers its classes, but {names[0].place.path} names them; list the names in the "
            "order of their numbers, from 0, as label_names under [data]"
        )


def _remark_on_spellings(labels: _Labels, tally: Tally) -> None:
    by_value = defaultdict(list)
    for key, label in labels.items():
        if len(label.spellings) > 1:
            spellings = [text for text, _ in label.spellings.most_common()]
            tally.remark(f"labels {quote_all(spellings)} are taken as one class")
        if (number := parse_number(key)) is not None and abs(number) < 2**53:
            by_value[number].append(label.name)
    for names in by_value.values():
        if len(names) > 1:
            tally.remark(f"labels {quote_all(names)} are taken as different classes")
    lone = [label.name for label in labels.values() if label.count == 1]
    if lone and sum(label.count for label in labels.values()) > 20 * len(labels):
        tally.remark(f"only one row has the label {quote_all(lone)}; is it mistyped?")


def _sorted_names(labels: _Labels) -> list[str]:
    numbers = {key for key in labels if parse_number(key) is not None}
    keys = sorted(sorted(labels), key=float) if numbers == labels.keys() else sorted(labels)
    return [key if key in numbers else labels[key].name for key in keys]


def _fit_to_model(
    names: Sequence[str], model_names: Sequence[str], job: Job, tally: Tally
) -> Sequence[str]:
    keys, model_keys = (sorted(map(class_key, group)) for group in (names, model_names))
    if keys == model_keys:
        return model_names
    # An ONNX graph keeps its head, whatever the data's classes are.
    if not hub.is_huggingface(job) and len(names) > 1:
        if set(keys) < set(model_keys):
            return model_names
        is_named = any(not key.startswith("label_") for key in model_keys)
        if is_named and not all(map(str.isdecimal, keys)):
            tally.remark(
                f"the classes {quote_all(names)} take over the model's outputs, "
                f"which stood for {quote_all(model_names)}"
            )
    return names
