"""What a Hugging Face model's config.json says about its head: which task, and which classes."""

from collections.abc import Mapping
from typing import Any

# A head with one logit judges two classes, and id2label has room for only one name. So Nebula
# writes both under this key: first the class of a low logit, then that of a high one.
BINARY_CLASSES_KEY = "class_names"

# The heads with one row of weights for each output, by how the names of their classes end.
_KINDS = {
    "ForSequenceClassification": "whole texts",
    "ForTokenClassification": "tokens",
    "ForQuestionAnswering": "answer spans",
    "ForMultipleChoice": "multiple choice",
}


def kind_of(class_name: str) -> str | None:
    """What the head of this class of transformers judges. None for a language or base model."""
    return next((kind for end, kind in _KINDS.items() if class_name.endswith(end)), None)


def kind(config: Mapping[str, Any]) -> str | None:
    return kind_of((config.get("architectures") or [""])[0])


def output_names(config: Mapping[str, Any]) -> list[str]:
    """A name for each logit. transformers does not write its default, two unnamed ones."""
    if names := config.get("id2label"):
        return [str(names[index]) for index in sorted(names, key=int)]
    return unnamed(config.get("num_labels") or 2)


def unnamed(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def is_scorer(config: Mapping[str, Any]) -> bool:
    """Whether the head gives a text one logit, as a reranker's or a reward model's does."""
    has_one = len(output_names(config)) == 1 and config.get("problem_type") != "regression"
    return has_one and kind(config) == kind_of("ForSequenceClassification")


def class_names(config: Mapping[str, Any]) -> list[str]:
    if is_scorer(config):
        return list(config.get(BINARY_CLASSES_KEY) or ("0", "1"))
    return output_names(config)
