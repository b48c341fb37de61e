"""From a job's data files to a DATA folder: tensors for the runtime, a manifest for all."""

import codecs
import dataclasses
import json
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nebula import cache, console, tools
from nebula.data import manifest as manifests
from nebula.data.classes import Classes
from nebula.data.columns import Row, RowReader
from nebula.data.manifest import Manifest
from nebula.data.records import quote_all
from nebula.data.tally import Event, Tally
from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.data.writer import Tensors, write_split
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import hub
from nebula.tasks import FEATURIZERS, featurizer_of
from nebula.tasks.task import Example, Setup

# Raise this when the same files and job would give other tensors, so that caches are not reused.
_REVISION = 1
_TASK_OPTIONS = sorted({option for task in FEATURIZERS.values() for option in task.options})


def is_text(job: Job) -> bool:
    """Whether the data needs a tokenizer. Tensor files are the compiler's to describe."""
    return any(path.suffix.lower() != ".safetensors" for path in job.data.train)


def prepare_cached(job: Job) -> Manifest:
    """The job's prepared data, made only if no earlier run has made the same."""
    if job.data.prepared:
        return Manifest.load(job.data.prepared)
    key = _key(job)
    return _reported(Manifest.load(cache.entry("data", key, lambda out: _write(job, key, out))))


def prepare(job: Job, out: Path) -> Manifest:
    """Writes `out`, which appears whole or not at all. Other data there is never replaced."""
    key = _key(job)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        if (out / manifests.FILE_NAME).is_file():
            manifest = Manifest.load(out)
            if manifest.preparation.get("key") == key and manifest.has_tensors("train"):
                return _reported(manifest)
        raise InputError(
            f"{out}: this holds something other than this job's data as it is now; "
            "remove it, or choose another folder"
        )
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "data")
        partial.mkdir()
        _write(job, key, partial)
        partial.rename(out)
    return _reported(Manifest.load(out))


def prepare_evaluation(job: Job, setup: Setup, out: Path) -> Manifest:
    """Writes only the evaluation rows, with the classes of a model that is already trained."""
    _check_files(job, "eval" if job.data.eval else "train")
    return _reported(_Preparation(job, setup).write(out, ["eval"]))


def make_setup(job: Job, tokenizer: Tokenizer) -> Setup:
    """Checks the job's data keys against its task and model."""
    task, data, limit = featurizer_of(job), job.data, tokenizer.position_limit
    for option in _TASK_OPTIONS:
        if getattr(data, option) is not None and option not in task.options:
            users = ", ".join(
                name for name, other in FEATURIZERS.items() if option in other.options
            )
            raise job.error(f"data.{option}", f"{option} applies only to the tasks {users}")
    try:
        codecs.lookup(data.encoding or "utf-8")
    except LookupError:
        raise job.error(
            "data.encoding", f'"{data.encoding}" is no known encoding, such as cp1252 or gbk'
        ) from None
    # Room for the special tokens, and for a token of each text and one to spare.
    texts = max(len(columns.text) for columns in task.usual_columns)
    least = tokenizer.special_count(texts) + texts + 1
    for key in ("max_length", "max_target_length"):
        length = getattr(data, key)
        if length and limit and length > limit:
            raise job.error(f"data.{key}", f"{key} is {length}; the model takes at most {limit}")
        if length and length < least:
            raise job.error(f"data.{key}", f"{key} is {length}; the task needs at least {least}")
    max_length = data.max_length or min(task.default_length, limit or task.default_length)
    return Setup(job, tokenizer, max_length)


def check_readable(job: Job, key: str, paths: Iterable[Path]) -> None:
    for path in paths:
        try:
            path.open("rb").close()
        except OSError as failure:
            raise job.error(key, f"cannot read {path}: {failure.strerror}") from None


def _check_files(job: Job, *splits: str) -> None:
    for split in splits:
        check_readable(job, f"data.{split}", getattr(job.data, split))


def _key(job: Job) -> str:
    """Identifies prepared data by the content of all that goes into it."""
    if not job.data.train:
        raise job.error("data.prepared", "there is nothing to prepare; name the train files")
    _check_files(job, "train", "eval")
    options = dataclasses.asdict(replace(job.data, prepared=None, cloud=None))
    for split in ("train", "eval"):
        options[split] = [(path.name, cache.file_digest(path)) for path in options[split]]
    tokenizer = hub.description_digest(tokenizer_folder(job)) if is_text(job) else None
    return cache.digest([_REVISION, options, job.model.task, job.model.loss, tokenizer])


def _write(job: Job, key: str, out: Path) -> None:
    if is_text(job):
        setup = make_setup(job, Tokenizer(job, tokenizer_folder(job)))
        evaluated = job.data.eval or job.data.eval_fraction
        manifest = _Preparation(job, setup).write(
            out, ["train", "eval"] if evaluated else ["train"]
        )
    else:
        chosen = [f"--data-set={job.data.name}"] if job.model.name and job.data.name else []
        tools.run("neb-compile", *job.arguments(), "--prepare", *chosen, "--out", out)
        manifest = Manifest.load(out)
    replace(manifest, preparation={**manifest.preparation, "key": key}).save()


def _reported(manifest: Manifest) -> Manifest:
    sizes = [f"{split['rows']:,} {name} rows" for name, split in manifest.splits.items()]
    source = f" from {columns}" if (columns := manifest.preparation.get("columns")) else ""
    classes = f"; classes {quote_all(manifest.label_names)}" if manifest.label_names else ""
    console.say(f"Data: {' and '.join(sizes)}{source}{classes}")
    for note in manifest.preparation.get("notes", ()):
        console.warn(note)
    return manifest


class _Preparation:
    """Reads each file twice: to count its rows and find its classes, and then to encode it."""

    def __init__(self, job: Job, setup: Setup) -> None:
        self._job = job
        self._task = featurizer_of(job)
        self._setup = setup
        self._reader = RowReader(job, self._task.usual_columns)
        self._row_counts: dict[str, int] = {}

    def write(self, out: Path, splits: Sequence[str]) -> Manifest:
        survey = Tally()
        with console.working("Reading the data"):
            self._survey(splits, survey)
        entries, counts, notes = {}, {}, survey.notes()
        for split in splits:
            tally = Tally()
            entries[split] = self._write_split(out, split, tally)
            counts[split] = tally.counts()
            notes += [f"{split}: {note}" for note in tally.notes()]
        preparation = {
            "columns": str(next(iter(self._reader.found.values()))),
            "max_length": self._setup.max_length,
            "pad_id": self._setup.tokenizer.pad_id,
            "counts": counts,
            "notes": notes,
        }
        return Manifest(out, entries, self._setup.classes.names or None, preparation)

    def _source(self, split: str) -> str:
        """The key of [data] that names a split's files."""
        return "train" if self._job.data.eval_fraction else split

    def _counted_rows(self, source: str) -> Iterator[Row]:
        self._row_counts[source] = 0
        rows = self._reader.rows(getattr(self._job.data, source))
        for row in _without_gaps(rows) if self._task.is_paired else rows:
            self._row_counts[source] += 1
            yield row

    def _survey(self, splits: Sequence[str], tally: Tally) -> None:
        if "label_names" in self._task.options and not self._setup.classes.names:
            self._setup = replace(self._setup, classes=self._find_classes(tally))
        for source in map(self._source, splits):
            if source not in self._row_counts:
                for _ in self._counted_rows(source):
                    pass

    def _find_classes(self, tally: Tally) -> Classes:
        if names := self._job.data.label_names:
            if len(names) < 2 or len(set(names)) < len(names):
                raise self._job.error("data.label_names", "list two or more classes, each once")
            return Classes(names)
        rows = (row for row in self._counted_rows("train") if not self._task.is_empty(row))
        cells = (cell for row in rows for cell in self._task.class_cells(row))
        classes = Classes.gather(cells, self._setup.tokenizer.class_names, tally)
        if len(classes.names) < 2:
            raise self._job.error(
                "data.train",
                f"training needs two classes or more, and the rows with text have "
                f"{quote_all(classes.names) or 'none'}; check that the columns are the right ones",
            )
        return classes

    def _write_split(self, out: Path, split: str, tally: Tally) -> dict[str, Any]:
        source = self._source(split)
        setup = replace(self._setup, tally=tally)
        with console.progress(f"Tokenizing the {split} data", self._row_counts[source]) as advance:
            rows = self._rows(split, advance)
            examples = self._task.encode(self._with_text(rows, tally), setup)
            entry = write_split(
                out / f"{split}.safetensors",
                self._task.layouts(setup.tokenizer),
                _tensors(examples, manifests.references_path(out) if split == "eval" else None),
            )
        if entry is None:
            causes = "; ".join(tally.notes()) or "there is too little text"
            remedy = "; raise max_length" if Event.NO_LABELS.name.lower() in tally.counts() else ""
            raise self._job.error(f"data.{source}", f"no {split} row is left: {causes}{remedy}")
        return entry

    def _rows(self, split: str, advance: Callable[[float], None]) -> Iterator[Row]:
        source = self._source(split)
        held_out = self._held_out()
        for row in self._reader.rows(getattr(self._job.data, source)):
            advance(1)
            if not self._job.data.eval_fraction or next(held_out) == (split == "eval"):
                yield row

    def _held_out(self) -> Iterator[bool]:
        """Says of each row in turn whether eval_fraction takes it (Knuth's Algorithm S)."""
        rows = self._row_counts["train"]
        wanted = min(max(1, round(rows * (self._job.data.eval_fraction or 0))), rows - 1)
        # Not the job's seed: runs that differ in seed are scored on the same rows.
        generator = random.Random(0)
        for left in range(rows, 0, -1):
            taken = generator.random() * left < wanted
            wanted -= taken
            yield taken

    def _with_text(self, rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
        for row in rows:
            if self._task.is_empty(row):
                tally.count(Event.EMPTY, row.place)
            else:
                yield row


def _without_gaps(rows: Iterable[Row]) -> Iterator[Row]:
    """Leaving a row out of one side of a parallel text would pair all later ones wrongly."""
    advice = "and the rows of the two languages pair by number; fill it, or remove it from both"
    last = None
    for row in rows:
        line = last.number + 1 if last and last.path == row.place.path else 1
        if row.prose and row.place.number > line:
            raise replace(row.place, number=line).error(f"the line is empty, {advice}")
        if row.text[0].is_empty():
            raise row.text[0].error(f"is empty, {advice}")
        last = row.place
        yield row


def _tensors(examples: Iterable[Example], references: Path | None) -> Iterator[Tensors]:
    """Passes on the examples' tensors, and writes their references to the file if there is one."""
    with ExitStack() as stack:
        file = None
        for example in examples:
            if references and example.reference is not None:
                file = file or stack.enter_context(references.open("w", encoding="utf-8"))
                file.write(json.dumps(example.reference, separators=(",", ":")) + "\n")
            yield example.tensors
