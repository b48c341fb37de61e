"""The model's own tokenizer, with the few facts of its configuration that preparation needs."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nebula.job import Job
from nebula.models import hub

Inputs = dict[str, list[int]]  # one row of each of the model's inputs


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
        return hub.description_folder(job)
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

    def windows(self, part: int, length: int, overlap: int = 0) -> Iterator["Tokens"]:
        """Slides over one part, keeping all other tokens in every window."""
        if len(self) <= length:
            yield self
            return
        inside = self.positions(part)
        before, after = range(inside[0]), range(inside[-1] + 1, len(self))
        room = length - len(before) - len(after)
        # The cap keeps a long question from shrinking the step to nothing.
        step = room - min(overlap, room * 3 // 4)
        for start in range(0, len(inside) - room + step, step):
            yield self.select([*before, *inside[start : start + room], *after])


class Tokenizer:
    def __init__(self, job: Job, folder: Path) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self._job = job
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.hf = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as failure:  # the libraries raise every type, Exception itself included
            cause = str(failure).strip().partition("\n")[0]
            raise self.error(f"cannot load the model's tokenizer ({cause})") from failure
        # Without its files, transformers makes up a tokenizer that reads every word as unknown.
        if len(self.hf) <= len(self.hf.all_special_ids):
            raise self.error(f"{folder} has no tokenizer; write it there with `save_pretrained`")
        if len(self.hf) > getattr(self.config, "vocab_size", len(self.hf)):
            raise self.error(
                f"the tokenizer has {len(self.hf)} tokens but the model only "
                f"{self.config.vocab_size}; call `resize_token_embeddings` and save it again"
            )
        with_types = "token_type_ids" in self.hf.model_input_names
        self.input_names = ["input_ids", "attention_mask"] + ["token_type_ids"] * with_types

    def error(self, message: str) -> Exception:
        return self._job.error("model.source", message)

    @property
    def pad_id(self) -> int:
        ids = (getattr(self.config, "pad_token_id", None), self.hf.pad_token_id, self.eos_id)
        return next((token for token in ids if token is not None and token >= 0), 0)

    @property
    def eos_id(self) -> int | None:
        return self.hf.eos_token_id

    @property
    def position_limit(self) -> int | None:
        """The longest row that the model has positions for, if its positions end."""
        limit: int | None = getattr(self.config, "max_position_embeddings", None)
        if limit is None or limit < 1:
            return None
        # RoBERTa and its relatives reserve two positions, which only their tokenizers tell.
        return limit - 2 if self.hf.model_max_length == limit - 2 else limit

    @property
    def class_names(self) -> list[str]:
        """The classes of the model's present head."""
        names = getattr(self.config, "id2label", None) or {}
        return [str(names[index]) for index in sorted(names)]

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
