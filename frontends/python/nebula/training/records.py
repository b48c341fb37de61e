"""The lines of metrics.jsonl and eval.jsonl."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nebula.training.tail import Tail

Record = dict[str, Any]


def read(file: Path) -> list[Record]:
    return parse(Tail(file).read())


def parse(lines: Iterable[str]) -> list[Record]:
    """Leaves out lines that a crash has damaged."""
    return [record for line in lines if (record := _parse_line(line))]


def _parse_line(line: str) -> Record | None:
    try:
        record = json.loads(line)
        return record if isinstance(record["step"], int) else None
    except (ValueError, KeyError, TypeError):
        return None


def merge_step(records: Sequence[Record]) -> Record:
    """A step as the cloud that knows the loss saw it, with the traffic of all links.

    Clouds that sync only now and then each have a loss of their own, and the step has their mean.
    """
    merged = dict(next((record for record in records if record["loss"] is not None), records[0]))
    for record in records:
        merged |= {name: value for name, value in record.items() if merged.get(name) is None}
    losses = [record["loss"] for record in records if record["loss"] is not None]
    if len(set(losses)) > 1:
        merged["loss"] = statistics.fmean(losses)
    merged["wire_bytes"] = sum(record["sent_bytes"] for record in records)
    del merged["sent_bytes"]
    return merged
