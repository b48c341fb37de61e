"""The model's own tokenizer, with the few facts of its configuration that preparation needs."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nebula.data import positions
from nebula.data.text_files import PIECE_CHARACTERS
from nebula.job import Job
from nebula.models import hub, source_head, special_tokens

Inputs = dict[str, list[int]]  # one row of each of the model's inputs
Token = tuple[int, tuple[int, int]]  # an id, and the characters that it stands for

_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "*vocab*", "*.model", "*.spm", "*.tiktoken")
# Far more than any usual text has; more is taken where it proves too little.
_CHARACTERS_PER_TOKEN = 32


def hide_pytorch() -> None:
    """Spares the seconds and memory that `transformers` spends on PyTorch to load a tokenizer.

    It lasts for the rest of the process, so only a command that runs no model may call it.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def tokenizer_folder(job: Job) -> Path:
    if hub.is_huggingface(job):
        if job.model.tokenizer:
            raise job.error(
                "model.tokenizer",
                "tokenizer is for .onnx sources; a Hugging Face model uses its own",
            )
        return special_tokens.folder_with(job)
    if job.model.tokenizer:
        model = replace(job.model, source=job.model.tokenizer)
        locations = {"model.source": job.locations.get("model.tokenizer", str(job.path))}
        return hub.description_folder(replace(job, model=model, locations=locations))
    # Hub repositories keep their exports in onnx/, a level below the tokenizer.
    for folder in Path(job.model.source).parents[:2]:
        if (folder / "tokenizer.json").is_file() and (folder / "config.json").is_file():
            return folder
    raise job.error(
        "model.source",
        "text data needs a tokenizer, and none lies beside this file; "
        'name a hub model or folder under [model], as in tokenizer = "org/name"',
    )


def without_marks(text: str, starts: Sequence[str] = (), ends: Sequence[str] = ()) -> str:
    """A text may bring the special tokens that will be put around it, and would have them twice."""
    for mark in filter(None, starts):
        while text.lstrip().startswith(mark):
            text = text.lstrip().removeprefix(mark)
    for mark in filter(None, ends):
        while text.rstrip().endswith(mark):
            text = text.rstrip().removesuffix(mark)
    return text


@dataclass(frozen=True)
class Tokens:
    """One text or pair, untruncated, with the characters that each token stands for."""

    inputs: Inputs
    offsets: list[tuple[int, int]]
    parts: list[int | None]  # 0 in the first text, 1 in the second, None for a special token

    def __len__(self) -> int:
        return len(self.parts)

    def positions(self, part: int) -> list[int]:
        return [position for position, found in enumerate(self.parts) if found == part]

    def select(self, positions: Sequence[int]) -> "Tokens":
        inputs = {name: [row[i] for i in positions] for name, row in self.inputs.items()}
        offsets, parts = [self.offsets[i] for i in positions], [self.parts[i] for i in positions]
        return Tokens(inputs, offsets, parts)

    def windows(
        self, part: int, length: int, overlap: int = 0, instead: Iterable[Token] | None = None
    ) -> Iterator["Tokens"]:
        """Slides over one part, keeping all other tokens in every window.

        `instead` takes the place of the part's own tokens, and is read only as far as needed.
        """
        if instead is None and len(self) <= length:
            yield self
            return
        inside = self.positions(part)
        start, end = inside[0], inside[-1] + 1
        room = length - len(self) + end - start
        # The cap keeps a long question from shrinking the step to nothing.
        step = room - min(overlap, room * 3 // 4)
        own = zip(self.inputs["input_ids"][start:end], self.offsets[start:end], strict=True)
        remaining = iter(own if instead is None else instead)
        window = list(itertools.islice(remaining, room))
        while True:
            # Its mask and type are the same for all of a part's tokens.
            tokens = self.select([*range(start), *[start] * len(window), *range(end, len(self))])
            for position, (token, offsets) in enumerate(window, start):
                tokens.inputs["input_ids"][position], tokens.offsets[position] = token, offsets
            yield tokens
            if not (more := list(itertools.islice(remaining, step))):
                return
            window = window[step:] + more


class Tokenizer:
    def __init__(self, job: Job, folder: Path) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self._job, self.folder = job, folder
        lacking = self.error(
            f"{folder} has no tokenizer files; write them there with the tokenizer's "
            "`save_pretrained`, or copy them from the model that this one was made from"
        )
        has_vocabulary = any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)
        # The libraries raise every type, Exception itself included.
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as failure:
            raise self._not_loaded("config.json", failure) from failure
        try:
            self.hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as failure:
            raise self._not_loaded("tokenizer", failure) if has_vocabulary else lacking from failure
        # Without its files, transformers makes up a tokenizer that reads every word as unknown.
        # One that reads bytes, as ByT5's does, needs none.
        is_made_up = self.hf.vocab_files_names and not has_vocabulary
        if is_made_up or len(self.hf) <= len(self.hf.all_special_ids):
            raise lacking
        with_types = "token_type_ids" in self.hf.model_input_names
        self.input_names = ["input_ids", "attention_mask"] + ["token_type_ids"] * with_types

    def error(self, message: str) -> Exception:
        return self._job.error("model.source", message)

    def _not_loaded(self, what: str, failure: Exception) -> Exception:
        cause = str(failure).strip().partition("\n")[0]
        return self.error(f"cannot load the model's {what} ({cause})")

    def embedding_rows(self, side: positions.Side = "encoder") -> int:
        """The ids that the model takes. Some published tokenizers have a few more."""
        config = positions.side_config(self.config, side)
        return getattr(config, "vocab_size", None) or len(self.hf)

    @cached_property
    def vocabulary_size(self) -> int:
        """The ids that both tokenizer and model know."""
        return min(len(self.hf), self.embedding_rows())

    @property
    def pad_id(self) -> int:
        ids = (getattr(self.config, "pad_token_id", None), self.hf.pad_token_id, self.eos_id)
        return next((i for i in ids if i is not None and 0 <= i < self.embedding_rows()), 0)

    @property
    def eos_id(self) -> int | None:
        return self.hf.eos_token_id

    @property
    def position_limit(self) -> int | None:
        """The longest row that the model has positions for, if its positions end."""
        return positions.limit(self.config, "encoder")

    @property
    def target_position_limit(self) -> int | None:
        """The same for the decoder of a model that has an encoder too."""
        return positions.limit(self.config, "decoder")

    @property
    def class_names(self) -> list[str]:
        """The classes of the model's present head."""
        return source_head.class_names(self.config.to_dict())

    def special_count(self, texts: int) -> int:
        """How many special tokens are added to one text, or to a pair."""
        return int(self.hf.num_special_tokens_to_add(pair=texts == 2))

    def encode(
        self, columns: Sequence[Sequence[str]], length: int, *, target: bool = False
    ) -> list[tuple[Inputs, bool]]:
        """Encodes a column of texts, or two of pairs. Says of each row whether it was cut."""
        keywords = ("text_target",) if target else ("text", "text_pair")

        def call(texts: Sequence[Sequence[str]], **options: Any) -> list[Inputs]:
            return self._rows(self._call(**dict(zip(keywords, texts, strict=False)), **options))

        def kept(text: str) -> str:
            """Enough to fill a row. Tokenizing takes memory for all that it is given."""
            size = max(PIECE_CHARACTERS, length * _CHARACTERS_PER_TOKEN)
            while size < len(text):
                part = text[-size:] if self.hf.truncation_side == "left" else text[:size]
                if len(call([[part]])[0]["input_ids"]) > 2 * length:
                    return part
                size *= 2
            return text

        def bare(text: str) -> str:
            inner = without_marks(text, marks, marks)
            return text if inner == text else inner.strip()

        marks = self.hf.convert_ids_to_tokens(call([[""]])[0]["input_ids"])
        columns = [[kept(bare(text)) for text in column] for column in columns]
        rows = [(inputs, False) for inputs in call(columns)]
        long = [i for i, (inputs, _) in enumerate(rows) if len(inputs["input_ids"]) > length]
        if long:
            texts = [[column[i] for i in long] for column in columns]
            for i, inputs in zip(
                long, call(texts, truncation=True, max_length=length), strict=True
            ):
                rows[i] = (inputs, True)
        return rows

    def tokens(self, *columns: Sequence[str], special: bool = True) -> list[Tokens]:
        if not self.hf.is_fast:
            raise self.error("this task needs character offsets, so the model needs tokenizer.json")
        batch = self._call(*columns, add_special_tokens=special)
        return [
            Tokens(inputs, encoding.offsets, encoding.sequence_ids)
            for inputs, encoding in zip(self._rows(batch), batch.encodings, strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.hf.decode(ids, skip_special_tokens=True))

    def _call(self, *texts: Any, **options: Any) -> Any:
        return self.hf(*texts, return_attention_mask=True, verbose=False, **options)

    def _rows(self, batch: Mapping[str, list[list[int]]]) -> list[Inputs]:
        names = [name for name in self.input_names if name in batch]
        rows = zip(*(batch[name] for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]
