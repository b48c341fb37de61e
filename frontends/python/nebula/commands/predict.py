"""Run a trained model on new text, and print a line of JSON for each row.

The text comes from files with the columns of the job's data (labels are not needed), or from
--text: once for a single text, twice for a pair or for a question and its passage.
"""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nebula import commands, console
from nebula.errors import InputError
from nebula.job import Job

if TYPE_CHECKING:
    from nebula.data.columns import Row
    from nebula.tasks.task import Decoding

_DECODING_FLAGS = ("max_new_tokens", "beams", "temperature", "rounds")

_TYPED = object()  # --chat with no text


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL",
        help="the folder that `nebula train` wrote, a Hugging Face model or an .onnx file",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--input", type=Path, nargs="+", action="extend", metavar="FILE", help="data files"
    )
    source.add_argument("--text", action="append", help="one row's text (twice for a pair)")
    source.add_argument(
        "--chat",
        nargs="?",
        const=_TYPED,
        action="append",
        metavar="TEXT",
        help="a message of one conversation (repeatable); without TEXT, each line that you type",
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message, for --chat")
    generation = parser.add_argument_group("generation (causal-lm, seq2seq and abnet-decoder)")
    generation.add_argument(
        "--max-new-tokens",
        type=_positive(int),
        metavar="N",
        help="default: 64, or the job's target length for seq2seq",
    )
    generation.add_argument(
        "--beams",
        type=_positive(int),
        metavar="N",
        help="use beam search; for abnet-decoder, the lengths to try (default: 4)",
    )
    generation.add_argument(
        "--rounds",
        type=_positive(int),
        metavar="N",
        help="of mask-predict, for abnet-decoder (default: 10)",
    )
    generation.add_argument(
        "--temperature", type=_positive(float), metavar="T", help="sample; the default is greedy"
    )


def run(arguments: argparse.Namespace) -> None:
    from nebula.tasks.task import Decoding

    job = commands.load_job(arguments)
    flags = {name: value for name in _DECODING_FLAGS if (value := getattr(arguments, name))}
    _check_flags(job, flags)
    first = job.by_data_set()[0]
    decoding = Decoding(**flags)
    if arguments.system and arguments.chat is None:
        raise InputError("--system applies only to --chat")
    if arguments.chat is not None:
        results = _chat(first, arguments, decoding)
    elif job.models:
        from nebula.tasks import trained_parts

        results = trained_parts.predict(job, arguments.model, _rows(first, arguments), decoding)
    else:
        from nebula.tasks import trained

        results = trained.predict(first, arguments.model, _rows(first, arguments), decoding)
    for result in results:
        sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
        sys.stdout.buffer.flush()


def _check_flags(job: Job, flags: Iterable[str]) -> None:
    from nebula.tasks import PARTS, TASKS, last_part_of, task_of

    task = last_part_of(job) if job.models else task_of(job)
    for flag in flags:
        if flag not in task.decoding_flags:
            users = [name for name, other in TASKS.items() if flag in other.decoding_flags]
            users += [name for name, other in PARTS.items() if flag in other.decoding_flags]
            subject = "tasks" if len(users) > 1 else "task"
            raise InputError(
                f"--{flag.replace('_', '-')} applies only to the {subject} {' and '.join(users)}"
            )


def _chat(job: Job, arguments: argparse.Namespace, decoding: "Decoding") -> Iterator[Any]:
    from nebula.tasks import TASKS, trained

    chatting = [name for name, task in TASKS.items() if task.takes_chat]
    if job.model.task not in chatting:
        raise InputError(f"--chat applies only to the task {' or '.join(chatting)}; use --text")
    turns = (_typed_lines() if text is _TYPED else [text] for text in arguments.chat)
    messages = itertools.chain.from_iterable(turns)
    return trained.converse(job, arguments.model, messages, arguments.system, decoding)


def _typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        console.say("Type a message on each line, and Ctrl-D to end.")
    yield from filter(None, map(str.strip, sys.stdin))


def _rows(job: Job, arguments: argparse.Namespace) -> Iterable["Row"]:
    from nebula.data.columns import Row, RowReader
    from nebula.data.records import Cell, Place
    from nebula.tasks import featurizer_of
    from nebula.tasks.task import Task

    task = featurizer_of(job)
    usual = task.prediction_columns if isinstance(task, Task) else task.usual_columns
    if arguments.input:
        for path in arguments.input:
            if not path.is_file():
                raise InputError(f"{path}: there is no such file")
        return RowReader(job, usual, labelled=False).rows(arguments.input)
    values, place = arguments.text, Place(Path("--text"), 1)
    is_fixed = job.data.text and usual is task.usual_columns
    counts = {len(job.data.text or ())} if is_fixed else {len(columns.text) for columns in usual}
    if len(values) not in counts:
        times = " or ".join({1: "once", 2: "twice"}[count] for count in sorted(counts))
        raise InputError(f"this job takes --text {times}; for several rows use --input FILE")
    cells = tuple(Cell(place, "text", value) for value in values)
    return [Row(place, cells, Cell(place, "", None))]


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive_number
