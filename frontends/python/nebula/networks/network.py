"""What a network is: a Hugging Face model, the modules added to it, and a graph over both."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from nebula.data.tokenizer import Tokenizer
from nebula.job import Job
from nebula.models.pytorch_tracing import Signature

ROWS = ("batch",)
TOKENS = ("batch", "sequence")
# Each row's summed loss, and its count of targets.
LOSS_OUTPUTS = {"loss": ROWS, "targets": ROWS}


class Network(ABC):
    auto_class: ClassVar[str]  # the class in transformers that loads the model
    freezes_source: ClassVar[bool] = False  # only weights that are new or added train

    def __init__(self, model: Any, tokenizer: Tokenizer, job: Job) -> None:
        """Adds its modules to `model`, so that they are stored with it."""
        self.model = model
        self.tokenizer = tokenizer
        self.job = job
        self.width: int = model.config.hidden_size

    @abstractmethod
    def signature(self) -> Signature: ...

    def run(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The graph's outputs by name. It takes its inputs from `tensors`."""
        signature = self.signature()
        outputs = signature.compute(self.model, {name: tensors[name] for name in signature.inputs})
        return dict(zip(signature.outputs, outputs, strict=True))

    def special_token(self, role: str) -> int:
        token = getattr(self.tokenizer.hf, f"{role}_token_id")
        if token is None:
            raise self.tokenizer.error(
                f"{self.job.model.task} needs a tokenizer with a {role} token, as BERT's has"
            )
        return int(token)

    def is_word(self, ids: Tensor, attention_mask: Tensor) -> Tensor:
        """False for padding and for the tokens that frame a text."""
        hf = self.tokenizer.hf
        return _is_none_of(ids, {*hf.all_special_ids} - {hf.unk_token_id}) & (attention_mask != 0)

    def vocabulary_logits(self, selection: Tensor | None, **inputs: Tensor) -> Tensor:
        """Runs a masked LM. Its head sees only `selection @ states`, if there is a selection."""

        def select(_module: Any, _arguments: Any, output: Any) -> None:
            if selection is not None:
                output.last_hidden_state = selection @ output.last_hidden_state

        with self.model.base_model.register_forward_hook(select):
            return self.model(**inputs, return_dict=True).logits


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy at each position of [rows, positions, classes]."""
    flat = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), reduction="none"
    )
    return flat.reshape_as(labels)


def row_totals(losses: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """The values of LOSS_OUTPUTS."""
    weights = counted.float()
    return (losses * weights).sum(1), weights.sum(1)


def random_ranks(eligible: Tensor) -> Tensor:
    """Numbers each row's eligible positions from 0 in a random order, and then the others."""
    draws = torch.rand_like(eligible, dtype=torch.float32)
    scores = torch.where(eligible, draws, 2.0)
    mine, theirs = scores[:, :, None], scores[:, None, :]
    position = torch.arange(eligible.shape[1])
    is_earlier = position[None, :] < position[:, None]
    return ((theirs < mine) | ((theirs == mine) & is_earlier)).float().sum(2).long()


def _is_none_of(ids: Tensor, tokens: Iterable[int]) -> Tensor:
    result = ids >= 0
    for token in sorted(tokens):
        result = result & (ids != token)
    return result
