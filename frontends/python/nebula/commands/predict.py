"""Run a trained model on new text, and print a line of JSON for each row.

The text comes from files with the columns of the job's data (labels are not needed), or from
--text: once for a single text, twice for a pair or for a question and its passage.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from nebula import commands
from nebula.errors import InputError
from nebula.job import Job

if TYPE_CHECKING:
    from nebula.data.columns import Row

_DECODING_FLAGS = ("max_new_tokens", "beams", "temperature")


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL",
        help="the folder that `nebula train` wrote, a Hugging Face folder or an .onnx file",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", type=Path, nargs="+", metavar="FILE", help="data files")
    source.add_argument("--text", action="append", help="one row's text (twice for a pair)")
    source.add_argument("--chat", metavar="TEXT", help="a user's message, for a chat model")
    generation = parser.add_argument_group("generation (causal-lm and seq2seq)")
    generation.add_argument(
        "--max-new-tokens",
        type=_positive(int),
        metavar="N",
        help="default: 64, or the job's target length for seq2seq",
    )
    generation.add_argument("--beams", type=_positive(int), metavar="N", help="use beam search")
    generation.add_argument(
        "--temperature", type=_positive(float), metavar="T", help="sample; the default is greedy"
    )


def run(arguments: argparse.Namespace) -> None:
    from nebula.tasks import task_of
    from nebula.tasks.task import Decoding
    from nebula.tasks.trained import predict

    job = commands.load_job(arguments).by_data_set()[0]
    flags = {name: value for name in _DECODING_FLAGS if (value := getattr(arguments, name))}
    if flags and not task_of(job).generates:
        flag = next(iter(flags)).replace("_", "-")
        raise InputError(f"--{flag} applies only to the tasks causal-lm and seq2seq")
    for result in predict(job, arguments.model, _rows(job, arguments), Decoding(**flags)):
        sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
        sys.stdout.buffer.flush()


def _rows(job: Job, arguments: argparse.Namespace) -> Iterable["Row"]:
    from nebula.data.columns import Row, RowReader
    from nebula.data.records import Cell, Place
    from nebula.tasks import task_of

    usual = task_of(job).usual_columns
    if arguments.input:
        for path in arguments.input:
            if not path.is_file():
                raise InputError(f"{path}: there is no such file")
        return RowReader(job, usual, labelled=False).rows(arguments.input)
    if arguments.text:
        values, place = arguments.text, Place(Path("--text"), 1)
    elif job.model.task == "causal-lm":
        values, place = [[{"role": "user", "content": arguments.chat}]], Place(Path("--chat"), 1)
    else:
        raise InputError("--chat applies only to the task causal-lm; use --text")
    counts = {len(job.data.text)} if job.data.text else {len(columns.text) for columns in usual}
    if arguments.text and len(values) not in counts:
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
