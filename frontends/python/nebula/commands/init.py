"""Write a commented job for a model and a data file, ready for `nebula train`.

It reads the model's configuration and tokenizer and the data, guesses the task, the columns, the
length, the rows to score on and the training values, and says what it guessed. Each option below
replaces a guess. No weights are downloaded.

examples:
  nebula init sentence-transformers/all-MiniLM-L6-v2 reviews.csv
  nebula init google/flan-t5-small pairs.tsv --text es --label en --out translate.toml
  nebula init model.onnx train.safetensors
"""

import argparse
import shlex
from pathlib import Path

from nebula import console, hub_rows, job
from nebula.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a hub name, a Hugging Face folder or an .onnx file"
    )
    parser.add_argument(
        "data",
        type=Path,
        nargs="+",
        metavar="DATA",
        help="files to train on (.csv, .jsonl, .parquet, .xlsx, .txt, ...), a folder with them, "
        "or the name of a data set on the hub",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("job.toml"), metavar="JOB", help="default: job.toml"
    )
    parser.add_argument("--force", action="store_true", help="replace JOB if it exists")
    guess = parser.add_argument_group("in place of a guess")
    guess.add_argument("--task", help="such as classification, regression or causal-lm")
    guess.add_argument(
        "--text", action="append", metavar="COLUMN", help="the text (twice for a pair)"
    )
    guess.add_argument("--label", metavar="COLUMN", help="what the model is to learn")
    guess.add_argument(
        "--eval",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="files to score on, or the splits of a data set",
    )
    guess.add_argument(
        "--lora", action="store_true", help="train adapters, though the whole model would fit"
    )
    guess.add_argument("--subset", metavar="NAME", help="of a data set that has several")
    guess.add_argument("--encoding", metavar="NAME", help="of text that is not UTF-8, as cp1252")
    guess.add_argument(
        "--tokenizer", metavar="MODEL", help="for an .onnx file that has none beside it"
    )
    rows = parser.add_argument_group("keys of [data] that are never guessed")
    rows.add_argument(
        "--skip-broken-rows", action="store_true", help="leave out rows that cannot be read"
    )
    rows.add_argument(
        "--unlabelled",
        nargs="*",
        metavar="LABEL",
        help="the labels that mark a row without one; give none if every label is a class",
    )
    for side in ("source", "target"):
        rows.add_argument(
            f"--{side}-language", metavar="CODE", help="for NLLB, M2M-100 and mBART, as deu_Latn"
        )


def run(arguments: argparse.Namespace) -> None:
    from nebula.data.tokenizer import hide_pytorch
    from nebula.inputs import Inputs
    from nebula.models import hub
    from nebula.starter import draft, job_text

    out: Path = arguments.out
    _check_out(out, replaces=arguments.force)
    given = _given(arguments)
    hide_pytorch()
    with console.working("Reading the model's description and the data"):
        tables = draft.draft(given)
    name = f"./{out}" if str(out).startswith("-") else str(out)
    command = shlex.join(["nebula", "train", name, "--out", f"runs/{out.stem}"])
    text = job_text.write(tables, out, command)
    with out.open("w" if arguments.force else "x", encoding="utf-8") as file:
        file.write(text)

    console.say(f"Wrote {out}:\n")
    for settings in tables.values():
        console.say("\n".join(f"  {line}" for line in job_text.lines(settings, out)) + "\n")
    if not hub.is_huggingface(given):
        # Such a graph gets no head to suit the data, and only the compiler can tell if it fits.
        with console.working("Checking that the graph fits the data"):
            Inputs(job.load(out)).plan()
    console.say(f"Change whatever is wrong there, and train with:\n\n  {command}")


def _check_out(out: Path, *, replaces: bool) -> None:
    if out.suffix != ".toml" or out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out {out}: name a .toml file in a folder that exists")
    if (out.exists() or out.is_symlink()) and not replaces:
        raise InputError(f"{out} exists; name another file with --out, or replace it with --force")


def _given(arguments: argparse.Namespace) -> job.Job:
    """What the command line says, as a job whose errors name the arguments."""
    from nebula.starter.files import training_files
    from nebula.starter.memory import USUAL_LORA
    from nebula.tasks import TASKS

    if arguments.task not in (None, *TASKS):
        raise InputError(f"--task {arguments.task}: choose one of {', '.join(TASKS)}")
    if len(arguments.text or ()) > 2:
        raise InputError("--text: give one column, or two for a pair")
    if arguments.label in (arguments.text or ()):
        raise InputError(f"--label {arguments.label}: this column is the text; name another")
    try:
        "a".encode(arguments.encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {arguments.encoding}: unknown; try cp1252 or gbk") from None
    if Path(arguments.model).is_file() and not arguments.model.endswith(".onnx"):
        raise InputError(
            f"{arguments.model}: this is a file but no .onnx model; "
            "the model comes first, as in `nebula init org/model data.csv`"
        )
    model = job.Model(
        _source(arguments.model),
        arguments.task,
        tokenizer=arguments.tokenizer and _source(arguments.tokenizer),
        lora=USUAL_LORA if arguments.lora else None,
    )
    name, train, evaluation = _dataset(arguments), arguments.data, arguments.eval
    if name:
        train, evaluation = (
            [hub_rows.path_of(str(split), name, arguments.subset, None) for split in splits]
            for splits in (["train"], evaluation)
        )
    data = job.Data(
        train if name else training_files(train),
        evaluation,
        dataset=name,
        subset=arguments.subset,
        text=arguments.text,
        label=arguments.label,
        encoding=arguments.encoding,
        skip_broken_rows=arguments.skip_broken_rows or None,
        unlabelled=arguments.unlabelled,
        source_language=arguments.source_language,
        target_language=arguments.target_language,
    )
    keys = ("eval", "text", "label", "unlabelled", "source_language", "target_language")
    places = {f"data.{key}": f"--{key.replace('_', '-')}" for key in keys}
    places |= {
        "model.source": "MODEL",
        "model.tokenizer": "--tokenizer",
        "data.train": "DATA",
        "data.dataset": "DATA is no file here",
    }
    return job.Job(arguments.out, model, data, job.Train(), locations=places)


def _dataset(arguments: argparse.Namespace) -> str | None:
    """A name such as org/name, or a folder of which the user wants a subset."""
    path, *others = arguments.data
    is_name = len(path.parts) == 2 and not path.suffix and not Path(path.parts[0]).exists()
    if arguments.subset and path.is_dir():
        return str(path.absolute())
    if arguments.subset and not is_name:
        raise InputError("--subset is for a data set that is given by its name or its folder")
    return str(path) if is_name and not others else None


def _source(name: str) -> str:
    """As in a loaded job, a path is absolute and a hub name is not."""
    name = name.removeprefix("https://huggingface.co/")
    is_path = name.endswith(".onnx") or name.startswith((".", "/")) or Path(name).exists()
    return str(Path(name).absolute()) if is_path else name
