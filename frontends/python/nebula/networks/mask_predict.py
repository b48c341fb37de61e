"""Mask-predict (Ghazvininejad et al. 2019): writes all of a translation at once, then mends it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nebula.networks.abnet import Decoder

LENGTHS = 4
ROUNDS = 10


def translate(
    decoder: Decoder, source: Mapping[str, Tensor], longest: int, lengths: int, rounds: int
) -> list[list[int]]:
    """For each row of the encoder's outputs, the surest of drafts at its likeliest lengths."""
    opening, closing = _frame(decoder)
    shortest = len(opening) + 1 + len(closing)
    likelihoods = decoder.length_logits(source["encoder_states"])[:, shortest : longest + 1]
    chosen = shortest + likelihoods.topk(min(lengths, likelihoods.shape[1])).indices
    drafts: list[list[tuple[float, list[int]]]] = [[] for _ in chosen]
    # Drafts of one length go together, and so need no padding.
    for length in chosen.unique().tolist():
        rows = (chosen == length).any(1).nonzero()[:, 0]
        own = {name: tensor[rows] for name, tensor in source.items()}
        words, scores = _draft(decoder, own, opening, length - shortest + 1, closing, rounds)
        for row, score, ids in zip(rows.tolist(), scores.tolist(), words.tolist(), strict=True):
            drafts[row].append((score, ids))
    return [max(candidates)[1] for candidates in drafts]


def _frame(decoder: Decoder) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before and after a text."""
    mask = decoder.special_token("mask")
    ids = decoder.tokenizer.hf(decoder.tokenizer.hf.mask_token)["input_ids"]
    return ids[: ids.index(mask)], ids[ids.index(mask) + 1 :]


def _draft(
    decoder: Decoder,
    source: Mapping[str, Tensor],
    opening: list[int],
    count: int,
    closing: list[int],
    rounds: int,
) -> tuple[Tensor, Tensor]:
    """`count` tokens for each row, and the mean of their log-probabilities."""
    mask, hf = decoder.special_token("mask"), decoder.tokenizer.hf
    rows = len(source["encoder_states"])
    ids = torch.tensor([*opening, *[mask] * count, *closing]).repeat(rows, 1)
    words, sureness = ids[:, len(opening) : len(opening) + count], torch.zeros(rows, count)
    for remaining in range(rounds, 0, -1):
        if not (redone := count * remaining // rounds):
            break
        places = sureness.topk(redone, largest=False).indices
        words.scatter_(1, places, mask)
        selection = torch.nn.functional.one_hot(places + len(opening), ids.shape[1]).float()
        scores = decoder.logits(ids, torch.ones_like(ids), source, selection).log_softmax(2)
        scores[:, :, hf.all_special_ids] = -torch.inf
        best = scores[:, :, : len(hf)].max(2)
        words.scatter_(1, places, best.indices)
        sureness.scatter_(1, places, best.values)
    return words, sureness.mean(1)
