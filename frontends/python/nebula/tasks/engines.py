"""Runs an exported model: a Hugging Face folder by transformers, an ONNX file by ONNX Runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.data.positions import side_config
from nebula.data.tokenizer import Inputs, Tokenizer
from nebula.errors import InputError, NebulaError
from nebula.models import peft_loading
from nebula.tasks.task import Decoding, Task

# A language model's logits take 200 kB or more for each token.
_BATCH_TOKENS = 1024
_ONNX_TYPES = {"float": "float32", "double": "float64"}
_GENERATION_TOKENS = ("bos_token_id", "eos_token_id", "forced_bos_token_id")

Batch = dict[str, NDArray[Any]]


class _Engine(ABC):
    def __init__(self, pad_id: int) -> None:
        self._pad_id = pad_id

    @abstractmethod
    def run(self, batch: Batch) -> NDArray[Any]: ...

    def logits(self, rows: Sequence[Inputs]) -> Iterator[NDArray[Any]]:
        start = 0
        while start < len(rows):
            end, width = start + 1, _width(rows[start])
            while end < len(rows):
                width = max(width, _width(rows[end]))
                if width * (end + 1 - start) > _BATCH_TOKENS:
                    break
                end += 1
            yield from self.run(self._pad(rows[start:end]))
            start = end

    def _pad(self, rows: Sequence[Inputs]) -> Batch:
        batch = {}
        for name in rows[0]:
            width = max(len(row[name]) for row in rows)
            batch[name] = np.full((len(rows), width), self._padding(name), np.int64)
            for padded, row in zip(batch[name], rows, strict=True):
                padded[: len(row[name])] = row[name]
        return batch

    def _padding(self, name: str) -> int:
        return self._pad_id if name.endswith("input_ids") else 0


def _width(row: Inputs) -> int:
    return max(map(len, row.values()))


class TransformersEngine(_Engine):
    def __init__(self, folder: Path, task: Task, pad_id: int, head: Mapping[str, Any]) -> None:
        import torch
        import transformers

        super().__init__(pad_id)
        transformers.logging.disable_progress_bar()
        self._task = task
        try:
            if peft_loading.is_adapter(folder):
                model, report = peft_loading.load(folder, task.auto_class, head), {}
            else:
                model, report = getattr(transformers, task.auto_class).from_pretrained(
                    folder, dtype=torch.float32, output_loading_info=True
                )
        except (OSError, ValueError, RuntimeError) as failure:
            cause = str(failure).strip().partition("\n")[0]
            raise InputError(f"{folder}: cannot load this for the job's task ({cause})") from None
        if missing := sorted(report.get("missing_keys", ())):
            raise InputError(
                f"{folder}: the model has no {missing[0]}, so it was not trained for the job's "
                "task; give the folder that `nebula train` wrote"
            )
        self._model = model.eval()
        self._folder = folder
        # A model's own penalties, bans and least length would apply even to greedy search.
        if settings := getattr(model, "generation_config", None):
            tokens = {name: getattr(settings, name) for name in _GENERATION_TOKENS}
            model.generation_config = transformers.GenerationConfig(**tokens)

    def _tensors(self, batch: Batch) -> dict[str, Any]:
        import torch

        rows = getattr(side_config(self._model.config, "encoder"), "vocab_size", None)
        if rows and (highest := batch["input_ids"].max()) >= rows:
            raise InputError(
                f"{self._folder}: the text has a token with the id {highest}, but the model has "
                f"embeddings for only {rows}; remove that token from the text"
            )
        return {name: torch.from_numpy(array).long() for name, array in batch.items()}

    def call(self, function: Callable[[Any], Any]) -> Any:
        """Gives `function` the PyTorch model."""
        import torch

        with torch.inference_mode():
            return function(self._model)

    def run(self, batch: Batch) -> NDArray[Any]:
        return self.call(partial(self._task.logits, inputs=self._tensors(batch))).numpy()

    def generate(self, rows: Sequence[Inputs], decoding: Decoding) -> list[list[int]]:
        inputs = self._tensors(self._pad(rows))
        # Without this top_k, only the 50 likeliest tokens would be drawn.
        sampling = {"temperature": decoding.temperature, "top_k": 0} if decoding.temperature else {}
        prompt = rows[0].get("decoder_input_ids")
        output = self._model.generate(
            **inputs,
            max_new_tokens=decoding.max_new_tokens,
            num_beams=decoding.beams or 1,
            do_sample=bool(sampling),
            pad_token_id=self._pad_id,
            decoder_start_token_id=prompt[0] if prompt else None,
            **sampling,
        )
        given = len(prompt) if prompt else inputs["input_ids"].shape[1]
        return output[:, given:].tolist()


class OnnxEngine(_Engine):
    def __init__(self, path: Path, tokenizer: Tokenizer | None) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise NebulaError("running an ONNX model needs `pip install onnxruntime`") from None

        super().__init__(tokenizer.pad_id if tokenizer else 0)
        self._path = path
        self._tokenizer = tokenizer
        try:
            self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as failure:  # its errors have no common base of their own
            raise InputError(f"{path}: ONNX Runtime cannot load this ({failure})") from None
        self._inputs = self._session.get_inputs()
        self._output = self._session.get_outputs()[0].name

    @property
    def input_names(self) -> list[str]:
        return [graph_input.name for graph_input in self._inputs]

    def run(self, batch: Batch) -> NDArray[Any]:
        """A graph with a fixed batch size gets that many rows at a time, filled with copies."""
        rows = len(next(iter(batch.values())))
        fixed = [i.shape[0] for i in self._inputs if i.shape and isinstance(i.shape[0], int)]
        size = fixed[0] if fixed else rows
        outputs = []
        for start in range(0, rows, size):
            chosen = np.minimum(np.arange(start, start + size), rows - 1)
            feed = {i.name: self._fit(batch, i)[chosen] for i in self._inputs}
            try:
                (output,) = self._session.run([self._output], feed)
            except Exception as failure:
                raise InputError(
                    f"{self._path}: the model fails on this data ({failure})"
                ) from None
            outputs.append(np.atleast_1d(output)[: rows - start])
        return np.concatenate(outputs)

    def _fit(self, batch: Batch, graph_input: Any) -> NDArray[Any]:
        if graph_input.name not in batch:
            raise InputError(f'{self._path}: the data has nothing for input "{graph_input.name}"')
        element = graph_input.type.removeprefix("tensor(").removesuffix(")")
        array = batch[graph_input.name].astype(_ONNX_TYPES.get(element, element))
        width = graph_input.shape[1] if len(graph_input.shape) == array.ndim == 2 else None
        if self._tokenizer and isinstance(width, int) and width > array.shape[1]:
            margins = ((0, 0), (0, width - array.shape[1]))
            return np.pad(array, margins, constant_values=self._padding(graph_input.name))
        return array

    def generate(self, rows: Sequence[Inputs], decoding: Decoding) -> list[list[int]]:
        """A training graph has no cache of keys and values, so each token runs all of it."""
        if (decoding.beams or 1) > 1:
            raise InputError(f"{self._path}: --beams needs a Hugging Face model, not an ONNX file")
        return [list(self._continue(row, decoding)) for row in rows]

    @cached_property
    def _stop_ids(self) -> list[int]:
        """Those that were noted beside the file. A chat model's replies end with their own."""
        from transformers import GenerationConfig

        if not self._path.with_name("generation_config.json").is_file():
            return []
        ids = GenerationConfig.from_pretrained(self._path.parent).eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or ())

    def _continue(self, row: Inputs, decoding: Decoding) -> Iterator[int]:
        assert self._tokenizer and decoding.max_new_tokens
        row = {name: list(values) for name, values in row.items()}
        growing = "decoder_input_ids" if "decoder_input_ids" in row else "input_ids"
        generator, stops = np.random.default_rng(), {*self._stop_ids, self._tokenizer.eos_id}
        for _ in range(decoding.max_new_tokens):
            logits = next(self.logits([row]))[len(row[growing]) - 1]
            # The largest of logits plus Gumbel noise is a sample of their softmax.
            token = int((logits + generator.gumbel(0, decoding.temperature, logits.shape)).argmax())
            yield token
            if token in stops:
                return
            row[growing].append(token)
            if growing == "input_ids":
                row["attention_mask"].append(1)
