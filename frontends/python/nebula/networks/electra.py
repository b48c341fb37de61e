"""ELECTRA: a generator fills masked tokens, and a discriminator tells which were replaced."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nebula import cache
from nebula.data.tokenizer import Tokenizer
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
from nebula.tasks.masked_lm import MASK_PROBABILITY

_IDS = "corrupted_input_ids"
# All that crosses. The attention mask follows from the ids.
_STREAM = {_IDS: TOKENS, "replaced": TOKENS}
# Counts are worked out in integers, so that every device rounds them alike.
_WHOLE = 10_000


class Generator(Network):
    auto_class = "AutoModelForMaskedLM"

    def signature(self) -> Signature:
        return Signature(
            {"input_ids": TOKENS, "attention_mask": TOKENS},
            self._corrupt,
            LOSS_OUTPUTS | _STREAM,
            denotations=_vocabulary(self.tokenizer),
        )

    def _corrupt(self, _model: Any, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        ids, attention_mask = inputs["input_ids"], inputs["attention_mask"]
        share = round(_WHOLE * (self.job.data.mask_probability or MASK_PROBABILITY))
        is_word = self.is_word(ids, attention_mask)
        ranks = random_ranks(is_word)
        # The share of a row's words, rounded, and at least one.
        wanted = is_word.long().sum(1, keepdim=True) * share
        is_masked = is_word & ((ranks == 0) | (ranks * _WHOLE + _WHOLE // 2 <= wanted))

        # The head, which may be most of the work, runs only on a slot for each masked position.
        slots = torch.arange(ids.shape[1] * share // _WHOLE + 1)
        fills = (ranks[:, None, :] == slots[:, None]) & is_masked[:, None, :]
        logits = self.vocabulary_logits(
            fills.float(),
            input_ids=torch.where(is_masked, self.special_token("mask"), ids),
            attention_mask=attention_mask,
        )
        losses = token_losses(logits, (fills * ids[:, None, :]).sum(2))

        # The largest of logits plus Gumbel noise is a sample of their softmax.
        drawn = (logits - torch.log(-torch.log(torch.rand_like(logits)))).argmax(2)
        samples = (fills * drawn[:, :, None]).sum(1)
        # Padding would hide its position, and a table may have more rows than there are tokens.
        pad = self.special_token("pad")
        replaced = is_masked & (samples != ids) & (samples != pad)
        replaced = replaced & (samples < len(self.tokenizer.hf))
        corrupted = torch.where(attention_mask != 0, torch.where(replaced, samples, ids), pad)
        return *row_totals(losses, fills.float().sum(2)), corrupted, replaced


class Discriminator(Network):
    auto_class = "AutoModel"

    def __init__(self, model: Any, tokenizer: Tokenizer, job: Job) -> None:
        super().__init__(model, tokenizer, job)
        # Named as in transformers' ELECTRA, so the head of such a model is taken over.
        model.discriminator_predictions = nn.ModuleDict(
            {
                "dense": nn.Linear(self.width, self.width),
                "dense_prediction": nn.Linear(self.width, 1),
            }
        )

    def signature(self) -> Signature:
        return Signature(
            _STREAM,
            self._judge,
            LOSS_OUTPUTS,
            input_types={"replaced": torch.bool},
            denotations=_vocabulary(self.tokenizer),
        )

    def logits(self, ids: Tensor) -> Tensor:
        """For each token, the log-odds that it was replaced."""
        attention_mask = (ids != self.special_token("pad")).long()
        states = self.model(input_ids=ids, attention_mask=attention_mask)[0]
        head = self.model.discriminator_predictions
        return head.dense_prediction(nn.functional.gelu(head.dense(states)))[:, :, 0]

    def _judge(self, _model: Any, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        logits = self.logits(inputs[_IDS])
        losses = nn.functional.softplus(torch.where(inputs["replaced"], -logits, logits))
        return row_totals(losses, inputs[_IDS] != self.special_token("pad"))


def _vocabulary(tokenizer: Tokenizer) -> dict[str, str]:
    """The compiler refuses to join ids that denote different things."""
    tokens = tokenizer.hf.get_vocab()
    digest = cache.digest([tokens, tokenizer.hf.pad_token_id])
    return {_IDS: f"ids of a vocabulary of {len(tokens)} tokens, {digest[:12]}"}
