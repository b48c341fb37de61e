"""The usual scores, by the definitions that their docstrings name. Most are fractions of one."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TIE_DIGITS = 6
_QUERIES = 256  # that are compared with all documents at once
_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Scripts that put no spaces between words: Chinese; and kana, Thai, Lao, Tibetan, Burmese, Khmer.
_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_OTHER_UNSPACED = "\u3040-\u30ff\uff66-\uff9f\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
_UNSPACED = re.compile(f"[{_HAN}{_OTHER_UNSPACED}]")
_WIDE_PUNCTUATION = re.compile("[\u3001\u3002\u3008-\u3011\uff01-\uff0f\uff1a-\uff1f]")


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else 0.0


def class_scores(labels: NDArray[Any], predicted: NDArray[Any], classes: int) -> dict[str, float]:
    """As in scikit-learn. Of two classes, the second is the positive one."""
    labels, predicted = labels.astype(np.int64), predicted.astype(np.int64)
    true, said, hits = (
        np.bincount(values, minlength=classes).astype(np.float64)
        for values in (labels, predicted, labels[labels == predicted])
    )
    f1 = 2 * hits / np.maximum(true + said, 1)
    rows = float(len(labels))
    spread = float(np.sqrt((rows**2 - said @ said) * (rows**2 - true @ true)))
    return {
        "accuracy": ratio(hits.sum(), rows),
        **({"f1": float(f1[1])} if classes == 2 else {}),
        "macro_f1": float(f1[true + said > 0].mean()),
        "matthews": ratio(hits.sum() * rows - true @ said, spread),
    }


def multi_label_scores(true: NDArray[Any], said: NDArray[Any]) -> dict[str, float]:
    """As in scikit-learn, from flags of rows by classes."""
    hits, both = (true & said).sum(0), true.sum(0) + said.sum(0)
    return {
        "micro_f1": ratio(2 * hits.sum(), both.sum()),
        "macro_f1": float((2 * hits / np.maximum(both, 1)).mean()),
    }


def retrieval_scores(queries: NDArray[Any], documents: NDArray[Any]) -> dict[str, float]:
    """Query i is to find document i among them all. The vectors have the length one."""
    # Copies of one text count once.
    distinct = np.unique(documents.round(_TIE_DIGITS), axis=0)
    own = np.einsum("ij,ij->i", queries, documents[: len(queries)]) + 10 ** -(_TIE_DIGITS - 1)
    chunks = (slice(first, first + _QUERIES) for first in range(0, len(queries), _QUERIES))
    ranks = 1 + np.concatenate([(queries[it] @ distinct.T > own[it, None]).sum(1) for it in chunks])
    return {
        "recall_at_1": float(np.mean(ranks == 1)),
        "recall_at_10": float(np.mean(ranks <= 10)),
        "mrr_at_10": float(np.mean((ranks <= 10) / ranks)),
    }


def regression_scores(labels: NDArray[Any], predicted: NDArray[Any]) -> dict[str, float]:
    """A correlation with a constant is given as zero."""
    labels, predicted = labels.astype(np.float64).ravel(), predicted.astype(np.float64).ravel()
    return {
        "rmse": float(np.sqrt(np.mean((labels - predicted) ** 2))),
        "pearson": _correlation(labels, predicted),
        "spearman": _correlation(_ranks(labels), _ranks(predicted)),
    }


def _correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    first, second = first - first.mean(), second - second.mean()
    return ratio(first @ second, np.sqrt((first @ first) * (second @ second)))


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Equal values share the mean of their ranks."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[group]


def marks_entities(tags: Sequence[str]) -> bool:
    return all(tag == "O" or re.match("[BIESLU]-.", tag) for tag in tags)


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Kind, first word and end of each entity, read from IOB, IOBES or BILOU as conlleval does."""
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for position, tag in enumerate(tags):
        mark, _, kind = tag.partition("-")
        if mark in "IEL" and kind == open_kind:
            found[-1] = (kind, found[-1][1], position + 1)
        elif kind:
            found.append((kind, position, position + 1))
        open_kind = kind if mark in "BI" else None
    return found


def entity_scores(true: Sequence[Sequence[str]], said: Sequence[Sequence[str]]) -> dict[str, float]:
    """An entity counts only with its exact kind and extent, as in CoNLL 2003."""
    wanted, found = (
        {(row, entity) for row, tags in enumerate(rows) for entity in entities(tags)}
        for rows in (true, said)
    )
    hits = len(wanted & found)
    return {
        "precision": ratio(hits, len(found)),
        "recall": ratio(hits, len(wanted)),
        "f1": ratio(2 * hits, len(wanted) + len(found)),
    }


def answer_scores(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """Exact match and word F1 against the nearest reference, as in SQuAD 2.0's script."""
    said = _answer_words(answer)
    choices = [words for words in map(_answer_words, references) if words] or [[]]

    def f1(words: list[str]) -> float:
        shared = (Counter(said) & Counter(words)).total()
        return 1.0 if said == words else ratio(2 * shared, len(said) + len(words))

    return float(said in choices), max(map(f1, choices))


def _answer_words(text: str) -> list[str]:
    """In a script without spaces, each character counts as a word."""
    text = _UNSPACED.sub(r" \g<0> ", _WIDE_PUNCTUATION.sub("", text))
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def translation_scores(
    outputs: Sequence[str], references: Sequence[str], lowercase: bool = False
) -> dict[str, float]:
    from sacrebleu.metrics import BLEU, CHRF

    options = {"lowercase": lowercase, "tokenize": _bleu_tokenizer(references)}
    # Where no reference has four words, even perfect output would have no 4-gram and score zero.
    own = BLEU(**options).corpus_score(references, [references])
    order = max(1, sum(map(bool, own.totals)))
    return {
        "bleu": BLEU(**options, max_ngram_order=order).corpus_score(outputs, [references]).score,
        "chrf": CHRF(lowercase=lowercase).corpus_score(outputs, [references]).score,
    }


def _bleu_tokenizer(references: Sequence[str]) -> str:
    """sacreBLEU's default splits at spaces, and so takes a Chinese sentence for one word."""
    text = "".join(references)
    han, others = (len(re.findall(f"[{script}]", text)) for script in (_HAN, _OTHER_UNSPACED))
    if 10 * (han + others) <= sum(map(str.isalpha, text)):
        return "13a"
    return "zh" if han > 10 * others else "char"
