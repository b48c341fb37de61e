"""What both the compiler and this package know of each task.

A module in tasks/ declares its tasks in the .toml file of the same name, which the build also
embeds in the compiler. A task is a table under its name, with these keys:

    class          its subclass of `Task` or `Part` in that module
    loss, targets  as the job's keys of those names; without a loss, it must feed another model
    shifts_labels  position i predicts the label of position i + 1
    keeps_logits   predictions are the logits, not their argmax, or its graph's output "predictions"
    scores         further outputs of its graph, each with a row's sum of something to report
    classifies_rows  it has one class for each row, so that the clouds can work out F1
    dropout        false if it trains without, unless the job asks
    model.KEY      a key of its own in the job's [model]
    data.KEY       the same in [data], for a key that changes how text is prepared

A key of its own has a `type`: "integer" or "number" (from `least`, which is 0 unless given, to
`most`; a number may be `above` a bound instead), "text", "flag", or "any" for a value that the task
checks itself. It may have a `default`, and under [model] a `hint` for those who give it to another
task. Tasks that share a key may differ only in its default. `Job.task_key` gives the value.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Forms = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Declaration:
    module: str
    class_name: str
    loss: str | None = None
    targets: str | None = None
    shifts_labels: bool = False
    keeps_logits: bool = False
    scores: Sequence[str] = ()
    classifies_rows: bool = False
    dropout: bool = True
    model: Forms = field(default_factory=dict)
    data: Forms = field(default_factory=dict)


def _read() -> dict[str, Declaration]:
    return {
        name: Declaration(f"nebula.tasks.{file.stem}", table.pop("class"), **table)
        for file in sorted(Path(__file__).with_name("tasks").glob("*.toml"))
        for name, table in tomllib.loads(file.read_text(encoding="utf-8")).items()
    }


DECLARATIONS = _read()
