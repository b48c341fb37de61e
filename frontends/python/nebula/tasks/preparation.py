"""From a job's data files to a DATA folder: tensors for the runtime, a manifest for all."""

import dataclasses
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nebula import cache, console, hub_rows, sealed_cache, tools
from nebula.data import manifest as manifests
from nebula.data.columns import Row, RowReader
from nebula.data.manifest import Manifest
from nebula.data.records import quote, quote_all
from nebula.data.tally import Event, Tally
from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.data.writer import Tensors, write_split
from nebula.declarations import DECLARATIONS
from nebula.errors import InputError
from nebula.job import Data, Job
from nebula.models import hub
from nebula.tasks import FEATURIZERS, class_weights, featurizer_of, mixing, screening
from nebula.tasks.causal_lm import CausalLm
from nebula.tasks.overlap import Overlap
from nebula.tasks.splits import Splits
from nebula.tasks.task import Example, Setup

# Raise this when the same files and job would give other tensors, so that caches are not reused.
_REVISION = 3
_KEY_VERSION = 1
# Any other key of [data] counts only when it is set, so that adding one changes no stored key.
_ALWAYS_IN_KEY = frozenset(
    {"train", "eval", "eval_fraction", "prepared", "cloud", "name", "text", "label", "label_names"}
    | {"max_length", "max_target_length", "stride", "prefix", "mask_probability", "encoding"}
)
_FEW_ROWS = 10  # too few to tell that max_length does not suit the data


def is_text(job: Job) -> bool:
    """Whether the data needs a tokenizer. Tensor files are the compiler's to describe."""
    return any(path.suffix.lower() != ".safetensors" for path in job.data.train)


def sources_key(job: Job) -> str:
    """Identifies what prepared data is made from, whichever release prepares it.

    Stored runs and data folders hold this key, so it must stay the same for the same sources.
    """
    if not job.data.train:
        raise job.error("data.prepared", "there is nothing to prepare; name the train files")
    _check_files(job, "train", "eval")
    options: dict[str, Any] = dict.fromkeys(_ALWAYS_IN_KEY)
    options |= _given_keys(replace(job.data, prepared=None, cloud=None, dataset=None))
    for split in ("train", "eval"):
        options[split] = [(path.name, cache.file_digest(path)) for path in options[split]]
    tokenizer = hub.description_digest(tokenizer_folder(job)) if is_text(job) else None
    return cache.digest([_KEY_VERSION, options, job.model.task, job.model.loss, tokenizer])


def prepare_cached(job: Job) -> Manifest:
    """The job's prepared data, made only if no earlier run has made the same."""
    if job.data.prepared:
        return Manifest.load(job.data.prepared)
    key = sources_key(job)
    folder = sealed_cache.entry("data", [_REVISION, key], lambda out: _write(job, key, out))
    return _reported(Manifest.load(folder))


def prepare(job: Job, out: Path) -> Manifest:
    """Writes `out`, which appears whole or not at all. Other data there is never replaced."""
    key = sources_key(job)
    occupied = InputError(
        f"{out}: this holds something other than this job's data as it is now; "
        "remove it, or choose another folder"
    )
    earlier = Manifest.load(out) if (out / manifests.FILE_NAME).is_file() else None
    if earlier and earlier.preparation.get("key") == key and earlier.is_whole():
        if earlier.preparation.get("revision") == _REVISION:
            return _reported(earlier)
    elif out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise occupied
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "data")
        partial.mkdir(0o700)
        _write(job, key, partial)
        if not earlier:
            partial.rename(out)
        elif Manifest.load(partial).splits == earlier.splits:
            # Another release made the same tensors, so only their description changes.
            for file in sorted(partial.iterdir(), key=lambda f: f.name == manifests.FILE_NAME):
                file.replace(out / file.name)
        else:
            raise occupied
    return _reported(Manifest.load(out))


def prepare_evaluation(job: Job, setup: Setup, out: Path) -> Manifest:
    """Writes only the evaluation rows, with the classes of a model that is already trained."""
    _check_files(job, "eval" if job.data.eval else "train")
    training_rows = RowReader(job, featurizer_of(job).usual_columns).rows(job.data.train)
    setup = replace(setup, classes=screening.trained_classes(training_rows, setup))
    return _reported(_Preparation(job, setup).write(out, ["eval"]))


def make_setup(job: Job, tokenizer: Tokenizer) -> Setup:
    """Checks the job's data keys against its task and model."""
    task, data, limit = featurizer_of(job), job.data, tokenizer.position_limit
    if data.unlabelled is not None and not screening.has_labels(task):
        raise job.error("data.unlabelled", "unlabelled applies only to classes and scores")
    for key in _given_keys(data):
        users = {
            name: other
            for name, other in FEATURIZERS.items()
            if key in other.options or key in DECLARATIONS[name].data
        }
        if users and task not in users.values():
            raise job.error(f"data.{key}", f"{key} applies only to the tasks {', '.join(users)}")
    try:
        "a".encode(data.encoding or "utf-8")
    except LookupError:
        raise job.error(
            "data.encoding", f'"{data.encoding}" is no known encoding, such as cp1252 or gbk'
        ) from None
    # Room for the special tokens, and for a token of each text and one to spare.
    texts = max(len(columns.text) for columns in task.usual_columns)
    least = tokenizer.special_count(texts) + texts + 1
    for key, most in (
        ("max_length", limit),
        ("max_target_length", tokenizer.target_position_limit),
    ):
        length = getattr(data, key)
        if length and most and length > most:
            raise job.error(f"data.{key}", f"{key} is {length}; the model takes at most {most}")
        if length and length < least:
            raise job.error(f"data.{key}", f"{key} is {length}; the task needs at least {least}")
    usual = task.usual_length(job)
    max_length = data.max_length or min(usual, limit or usual)
    return Setup(job, tokenizer, max_length, tally=_new_tally(job))


def _given_keys(data: Data) -> dict[str, Any]:
    keys = dataclasses.asdict(data)
    keys |= keys.pop("task_keys")
    return {key: value for key, value in keys.items() if value is not None}


def _new_tally(job: Job) -> Tally:
    return Tally(skips_broken=bool(job.data.skip_broken_rows))


def check_readable(job: Job, key: str, paths: Iterable[Path]) -> None:
    for path in paths:
        try:
            path.open("rb").close()
        except OSError as failure:
            raise job.error(key, f"cannot read {path}: {failure.strerror}") from None


def fetch_rows(job: Job) -> None:
    """Makes the files of a data set that the job gives by name."""
    if (data := job.data).dataset:
        try:
            hub_rows.fetch((*data.train, *data.eval), data.dataset, data.subset, data.revision)
        except InputError as failure:
            raise job.error("data.dataset", str(failure)) from None


def _check_files(job: Job, *splits: str) -> None:
    fetch_rows(job)
    for split in splits:
        check_readable(job, f"data.{split}", getattr(job.data, split))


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
    replace(
        manifest, preparation={**manifest.preparation, "key": key, "revision": _REVISION}
    ).save()
    # The folder's mode would not protect them once they are linked into a bundle.
    for file in out.iterdir():
        file.chmod(0o600)


def _reported(manifest: Manifest) -> Manifest:
    sizes = [f"{split['rows']:,} {name} rows" for name, split in manifest.splits.items()]
    source = f" from {columns}" if (columns := manifest.preparation.get("columns")) else ""
    classes = f"; classes {quote_all(manifest.label_names)}" if manifest.label_names else ""
    console.say(f"Data: {' and '.join(sizes)}{source}{classes}")
    for note in manifest.preparation.get("notes", ()):
        console.warn(note)
    return manifest


class _Preparation:
    """Reads each file to count its rows and find its classes, and then again to encode it."""

    def __init__(self, job: Job, setup: Setup) -> None:
        self._job = job
        self._task = featurizer_of(job)
        self._setup = replace(setup, tally=Tally())
        self._splits = Splits(job)
        self._overlap: Overlap | None = None  # if its rows are to be kept out of training
        self._class_weights: Sequence[float] | None = None

    def write(self, out: Path, splits: Sequence[str]) -> Manifest:
        with console.working("Reading the data"):
            if "train" in splits:
                self._survey_training()
            totals = {split: self._splits.count(split) for split in splits}
        if screening.has_labels(self._task):
            self._splits.check_columns_agree()
        entries, counts, notes = {}, {}, []
        for split in splits:
            tally = _new_tally(self._job)
            with console.progress(f"Tokenizing the {split} data", totals[split]) as advance:
                entries[split] = self._write_split(out, split, tally, advance)
            counts[split] = tally.counts()
            notes += [f"{split}: {note}" for note in tally.notes()]
        preparation = {
            "columns": str(self._splits.reader.found[self._splits.files(splits[0])[0]]),
            "max_length": self._setup.max_length,
            "pad_id": self._setup.tokenizer.pad_id,
            "counts": counts,
            "notes": self._setup.tally.notes() + notes,
            **self._setup.facts,
        }
        classes = self._setup.classes
        return Manifest(out, entries, classes.names or None, preparation, classes.rare)

    def _survey_training(self) -> None:
        rows = self._splits.all_rows
        classes = screening.training_classes(rows("train"), self._setup, rows("eval"))
        if "label_names" in self._task.options and len(classes.names) < 2:
            raise self._job.error(
                "data.train",
                f"training needs two classes or more, and the rows with text have "
                f"{quote_all(classes.names) or 'none'}; check that the columns are the right ones",
            )
        self._setup = replace(self._setup, classes=classes)
        self._class_weights = class_weights.choose(self._splits.own_rows("train"), self._setup)
        self._splits.remark_on_files(self._setup.tally)
        if self._job.data.eval:
            overlap = Overlap(rows("train"), rows("eval"))
            if overlap.is_mendable and not self._task.is_paired:
                self._overlap = overlap
            else:
                overlap.report(self._setup.tally)

    def _write_split(
        self, out: Path, split: str, tally: Tally, advance: Callable[[float], None]
    ) -> dict[str, Any]:
        setup = replace(self._setup, tally=tally)
        rows = screening.usable_rows(self._rows(split, tally, advance), setup)
        layouts, examples = self._task.layouts_for(setup), self._task.encode(rows, setup)
        if weights := self._class_weights:
            # Scores count every label alike.
            weights = weights if split == "train" else [1.0] * len(weights)
            layouts, examples = class_weights.apply(weights, layouts, examples)
        references = manifests.references_path(out) if split == "eval" else None
        entry = write_split(out / f"{split}.safetensors", layouts, _tensors(examples, references))
        self._splits.count_broken(split, tally)
        unlearned = tally.counts().get(Event.NO_LABELS.name.lower(), 0)
        is_mostly_lost = entry and unlearned > max(entry["rows"], _FEW_ROWS)
        if entry is None or (is_mostly_lost and isinstance(self._task, CausalLm)):
            causes = "; ".join(tally.notes()) or "there is too little text"
            left = f"most {split} rows are lost" if entry else f"no {split} row is left"
            remedy = "; raise max_length" if unlearned else ""
            raise self._job.error(f"data.{self._splits.source(split)}", f"{left}: {causes}{remedy}")
        self._check_ids(split, entry["tensors"])
        return entry

    def _rows(self, split: str, tally: Tally, advance: Callable[[float], None]) -> Iterator[Row]:
        def is_scored(row: Row) -> bool:
            return bool(split == "train" and self._overlap and self._overlap.is_shared(row))

        for row, is_own in self._splits.memberships(split):
            advance(1)
            if is_scored(row):
                tally.count(Event.IN_EVALUATION, row.place)
            elif is_own:
                yield row
        if split == "train" and self._job.data.mix:
            repeats = mixing.repeats(self._job, self._splits, tally)
            yield from itertools.filterfalse(is_scored, repeats)

    def _check_ids(self, split: str, tensors: Mapping[str, Any]) -> None:
        """A tokenizer may have more tokens than its model, so long as no row uses them."""
        tokenizer = self._setup.tokenizer
        tables = {n: tokenizer.embedding_rows() for n in tensors if n.endswith("input_ids")}
        if "decoder_input_ids" in tensors:
            tables |= dict.fromkeys(
                ["decoder_input_ids", "labels"], tokenizer.embedding_rows("decoder")
            )
        for name, size in tables.items():
            if name in tensors and (highest := tensors[name]["max"]) >= size:
                token = tokenizer.hf.convert_ids_to_tokens(highest)
                fault = (
                    f"the token {quote(token)} has the id {highest}, but the model has embeddings "
                    f"for only {size}; call `resize_token_embeddings` and save it again"
                )
                for row in self._splits.all_rows(split):
                    if any(token in str(cell.value) for cell in (*row.text, row.label)):
                        raise row.place.error(f"{fault}, or remove the token from the data")
                raise tokenizer.error(fault)


def _tensors(examples: Iterable[Example], references: Path | None) -> Iterator[Tensors]:
    """Passes on the examples' tensors, and writes their references to the file if there is one."""
    with ExitStack() as stack:
        file = None
        for example in examples:
            if references and example.reference is not None:
                file = file or stack.enter_context(references.open("w", encoding="utf-8"))
                file.write(json.dumps(example.reference, separators=(",", ":")) + "\n")
            yield example.tensors
