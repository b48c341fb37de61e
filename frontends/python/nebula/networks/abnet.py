"""ABNet (Guo et al. 2020): two frozen BERTs that translate through adapters after their layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.job import Job
from nebula.models.pytorch_tracing import Signature
from nebula.networks.network import (
    LOSS_OUTPUTS,
    TOKENS,
    Network,
    random_ranks,
    row_totals,
    token_losses,
)

_LABEL_SMOOTHING = 0.1
_LENGTH_LOSS_WEIGHT = 0.1
_TARGET_TOKENS = ("batch", "target_sequence")


class Encoder(Network):
    auto_class = "AutoModel"
    freezes_source = True

    def __init__(self, model: Any, tokenizer: Tokenizer, job: Job) -> None:
        super().__init__(model, tokenizer, job)
        inner = job.task_key("model.adapter_width")
        self._layers = _find_layers(self)
        model.adapters = nn.ModuleList(_EncoderAdapter(self.width, inner) for _ in self._layers)

    def signature(self) -> Signature:
        inputs = {"input_ids": TOKENS, "attention_mask": TOKENS}
        return Signature(inputs, self._encode, _encoder_outputs(self.width))

    def _encode(self, _model: Any, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        with _following(self._layers, list(self.model.adapters)):
            return self.model(**inputs)[0], inputs["attention_mask"]


class Decoder(Network):
    auto_class = "AutoModelForMaskedLM"
    freezes_source = True

    def __init__(self, model: Any, tokenizer: Tokenizer, job: Job) -> None:
        super().__init__(model, tokenizer, job)
        (encoder,) = job.producers
        self._source_width = Tokenizer(encoder, tokenizer_folder(encoder)).config.hidden_size
        inner = job.task_key("model.adapter_width")
        self._layers = _find_layers(self)
        model.adapters = nn.ModuleList(
            _DecoderAdapter(model.config, self._source_width, inner) for _ in self._layers
        )
        longest = model.config.max_position_embeddings
        model.length_head = nn.Linear(self._source_width, longest + 1)

    def signature(self) -> Signature:
        own = {"decoder_input_ids": _TARGET_TOKENS, "decoder_attention_mask": _TARGET_TOKENS}
        return Signature(
            own | _encoder_outputs(self._source_width),
            self._score,
            LOSS_OUTPUTS,
            input_types={"encoder_states": torch.float32},
        )

    def length_logits(self, encoder_states: Tensor) -> Tensor:
        """The source's first token predicts how many tokens the target has, special ones too."""
        return self.model.length_head(encoder_states[:, 0])

    def logits(
        self,
        ids: Tensor,
        attention_mask: Tensor,
        source: Mapping[str, Tensor],
        selection: Tensor | None = None,
    ) -> Tensor:
        """`source` holds the encoder's outputs."""
        is_padding = source["encoder_attention_mask"][:, None, None, :] == 0
        bias = is_padding.float() * torch.finfo(torch.float32).min
        adapters = [
            partial(adapter, source=source["encoder_states"], bias=bias)
            for adapter in self.model.adapters
        ]
        with _following(self._layers, adapters):
            return self.vocabulary_logits(selection, input_ids=ids, attention_mask=attention_mask)

    def _score(self, _model: Any, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        ids, attention_mask = inputs["decoder_input_ids"], inputs["decoder_attention_mask"]
        is_word = self.is_word(ids, attention_mask)
        ranks = random_ranks(is_word)
        # Any number of words from one to all is as likely.
        words = is_word.float().sum(1, keepdim=True)
        is_masked = ranks.float() < torch.rand_like(words) * words

        masked = torch.where(is_masked, self.special_token("mask"), ids)
        logits = self.logits(masked, attention_mask, inputs)
        # Smoothing moves a share of the label's logit to the mean of all.
        lead = logits.gather(2, ids[:, :, None])[:, :, 0] - logits.mean(2)
        loss, targets = row_totals(token_losses(logits, ids) + _LABEL_SMOOTHING * lead, is_masked)
        length_loss = nn.functional.cross_entropy(
            self.length_logits(inputs["encoder_states"]), attention_mask.sum(1), reduction="none"
        )
        return loss + _LENGTH_LOSS_WEIGHT * length_loss, targets


class _EncoderAdapter(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.first, self.second = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, states: Tensor) -> Tensor:
        return states + self.second(self.first(self.norm(states)).relu())


class _DecoderAdapter(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any, source_width: int, inner: int) -> None:
        super().__init__()
        width = config.hidden_size
        self._head_shape = (config.num_attention_heads, width // config.num_attention_heads)
        self.query, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = nn.Linear(source_width, width), nn.Linear(source_width, width)
        self.first, self.second = nn.Linear(width, inner), nn.Linear(inner, width)
        self.attention_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(getattr(config, "hidden_dropout_prob", 0.1))

    def forward(self, states: Tensor, source: Tensor, bias: Tensor) -> Tensor:
        query = self._by_head(self.query(states))
        key, value = self._by_head(self.key(source)), self._by_head(self.value(source))
        scores = query @ key.transpose(2, 3) * self._head_shape[1] ** -0.5 + bias
        context = (scores.softmax(3) @ value).transpose(1, 2).flatten(2)
        states = self.attention_norm(states + self.dropout(self.output(context)))
        return self.norm(states + self.dropout(self.second(self.first(states).relu())))

    def _by_head(self, states: Tensor) -> Tensor:
        return states.reshape(*states.shape[:2], *self._head_shape).transpose(1, 2)


def _encoder_outputs(width: int) -> dict[str, tuple[str | int, ...]]:
    return {"encoder_states": (*TOKENS, width), "encoder_attention_mask": TOKENS}


def _find_layers(network: Network) -> list[Any]:
    count = network.model.config.num_hidden_layers
    for module in network.model.base_model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise network.tokenizer.error(f"cannot find the model's {count} layers, to adapt them")


@contextmanager
def _following(layers: list[Any], adapters: Sequence[Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Passes each layer's states through its adapter."""

    def adapt(adapter: Callable[[Tensor], Tensor], _layer: Any, _inputs: Any, output: Any) -> Any:
        return (adapter(output[0]), *output[1:]) if isinstance(output, tuple) else adapter(output)

    with ExitStack() as hooks:
        for layer, adapter in zip(layers, adapters, strict=True):
            hooks.enter_context(layer.register_forward_hook(partial(adapt, adapter)))
        yield
