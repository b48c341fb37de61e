"""Decides what becomes of the source's head, by what its outputs mean and never by their number."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nebula.data.classes import class_key
from nebula.data.manifest import Manifest
from nebula.data.records import quote_all
from nebula.job import Job
from nebula.models import hub, source_head
from nebula.tasks import task_of

# Two classes of which one logit can only mean the second.
_TRUTH_VALUES = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"))
_OPPOSITES = (("negative", "positive"), ("neg", "pos"), ("irrelevant", "relevant"))


@dataclass(frozen=True)
class Head:
    settings: Mapping[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    # For each output, the source's output that it starts from, or None if it is drawn. Empty for
    # a head that is taken as it is.
    rows: Sequence[int | None] = ()
    is_foreign: bool = False  # it was trained for another kind of task, so none of it is kept
    binary_classes: Sequence[str] = ()  # of a head with one logit
    # What to tell the user, if the source's files do hold a head:
    note: str | None = None
    warning: str | None = None


def choose(job: Job, manifest: Manifest) -> Head:
    """Goes by config.json alone, so it needs neither the weights nor PyTorch."""
    task, config = task_of(job), read_config(job)
    head = Head(task.model_config(manifest))
    wanted, found = source_head.kind_of(task.auto_class), source_head.kind(config)
    if not wanted or job.model.init == "random":
        return head
    # Question answering has two outputs, for an answer's start and end.
    count = head.settings.get("num_labels", 2)
    if found and found != wanted:
        warning = f"its head was trained for {found}, so a new one for {wanted} is drawn"
        return replace(_new(head, count), is_foreign=True, warning=warning)
    if "label_names" not in task.options:
        return _for_values(head, count, config)
    names = list(manifest.label_names or map(str, range(count)))
    may_score = source_head.is_scorer(config) and task.declared.classifies_rows
    if may_score and (kept := _for_scorer(head, names, config)):
        return kept
    outputs = source_head.output_names(config)
    known = {key(name): row for key in (class_key, str) for row, name in enumerate(outputs)}
    # Whoever holds only the manifest does not know the rare classes' names, and must decide alike.
    rows = [
        None if index in manifest.rare_classes else known.get(name, known.get(class_key(name)))
        for index, name in enumerate(names)
    ]
    if any(row is not None for row in rows):
        return _by_name(head, names, outputs, rows)
    return _by_number(head, names, outputs, bool(job.data.label_names))


def absence_note(job: Job) -> str:
    return f"it has no head for {job.model.task}, so a new one is drawn"


def read_config(job: Job) -> dict[str, Any]:
    file = hub.description_folder(job) / "config.json"
    try:
        config = dict(json.loads(file.read_bytes()))
        source_head.output_names(config)
    except (ValueError, TypeError) as failure:
        raise job.error("model.source", f"cannot read {file} ({failure})") from None
    return config


def _new(head: Head, count: int) -> Head:
    """The source's class names must not outlive its head."""
    return replace(
        head, settings={**_naming(source_head.unnamed(count)), **head.settings}, rows=[None] * count
    )


def _naming(names: Sequence[str]) -> dict[str, Any]:
    return {
        "num_labels": len(names),
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
    }


def _for_values(head: Head, count: int, config: Mapping[str, Any]) -> Head:
    """Regression and question answering, whose outputs have no names."""
    outputs = source_head.output_names(config)
    if len(outputs) == count:
        return replace(head, note="its trained head is kept")
    warning = f"its head for the classes {quote_all(outputs)} is replaced by a new one"
    return replace(_new(head, count), warning=warning)


def _for_scorer(head: Head, names: Sequence[str], config: Mapping[str, Any]) -> Head | None:
    positive = _positive(names, config)
    if positive is None:
        return None
    if positive == 0:
        note = f"its one logit becomes that of {quote_all(names[:1])}, the first of two classes"
        return replace(head, rows=[0, None], note=note)
    # Under this problem type transformers, too, takes the logit's sigmoid.
    settings = {**head.settings, **_naming(names[1:]), "problem_type": "multi_label_classification"}
    note = (
        "its head with one logit is kept, and trains by binary cross-entropy: "
        f"a high logit means {quote_all(names[1:])}"
    )
    return Head(settings, binary_classes=names, note=note)


def _positive(names: Sequence[str], config: Mapping[str, Any]) -> int | None:
    """Which of two classes a high logit stands for, if their names tell."""
    if len(names) != 2:
        return None
    keys = [class_key(name) for name in names]
    (output,) = map(class_key, source_head.output_names(config))
    if output in keys:
        return keys.index(output)
    for index, (own, other) in enumerate((keys, keys[::-1])):
        is_negated = bool(re.fullmatch(rf"no[tn][-_ ]?{re.escape(own)}", other))
        is_opposed = is_negated or (other, own) in _OPPOSITES
        # A logit with a name of its own, such as "toxic", does not stand for "relevant".
        if (other, own) in _TRUTH_VALUES or (is_opposed and output in ("label_0", "1")):
            return index
    return None


def _by_number(head: Head, names: Sequence[str], outputs: Sequence[str], is_listed: bool) -> Head:
    """For a head that has none of the names."""
    is_unnamed = list(outputs) == source_head.unnamed(len(outputs))
    numbers = [str(index) for index in range(len(outputs))]
    if sorted(map(class_key, names)) == sorted(numbers):
        rows = [int(class_key(name)) for name in names]
        pairs = ", ".join(f"{index} is {quote_all([n])}" for index, n in enumerate(outputs[:4]))
        meaning = "" if is_unnamed else f": {pairs}{', ...' if len(outputs) > 4 else ''}"
        note = f"its trained head is kept, and the labels number its classes{meaning}"
        return replace(head, rows=rows, note=note)
    if is_unnamed and len(names) == len(outputs) and is_listed:
        note = "its trained head is kept, and its unnamed classes take the order of label_names"
        return replace(head, note=note)

    if len(outputs) == 1:
        warning = f"its head with one output does not stand for the classes {quote_all(names)}"
    elif is_unnamed and len(names) == len(outputs):
        warning = "its head does not name its classes (to keep it, list them in data.label_names)"
    else:
        warning = f"its head has the classes {quote_all(outputs)}, and the data {quote_all(names)}"
    return replace(_new(head, len(names)), warning=f"{warning}, so a new one is drawn")


def _by_name(
    head: Head, names: Sequence[str], outputs: Sequence[str], rows: Sequence[int | None]
) -> Head:
    added = [name for name, row in zip(names, rows, strict=True) if row is None]
    dropped = [name for index, name in enumerate(outputs) if index not in rows]
    facts = ["its trained head is kept, with each class found by its name"]
    if added:
        facts.append(f"it is extended by {quote_all(added)}")
    if dropped:
        facts.append(f"it loses {quote_all(dropped)}, which the data lacks")
        return replace(head, rows=rows, warning="; ".join(facts))
    return replace(head, rows=rows, note="; ".join(facts))
