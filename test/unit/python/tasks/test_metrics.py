import math

import numpy as np
import pytest
import sacrebleu

from nebula.tasks import metrics


def test_two_classes():
    # 3 true positives, 2 false negatives, 1 false positive, 4 true negatives.
    labels, said = np.array([1] * 5 + [0] * 5), np.array([1, 1, 1, 0, 0, 1, 0, 0, 0, 0])
    assert metrics.class_scores(labels, said, 2) == pytest.approx(
        {
            "accuracy": 0.7,
            "f1": 6 / 9,
            "macro_f1": (6 / 9 + 8 / 11) / 2,
            "matthews": np.corrcoef(labels, said)[0, 1],
        }
    )


def test_an_absent_class_and_a_constant_guess():
    scores = metrics.class_scores(np.array([0, 0, 2]), np.array([0, 0, 0]), 3)
    assert scores == pytest.approx({"accuracy": 2 / 3, "macro_f1": 0.4, "matthews": 0})


def test_regression_with_ties():
    labels, said = np.array([1.0, 2, 2, 10]), np.array([1.0, 3, 2, 4])
    assert metrics.regression_scores(labels, said) == pytest.approx(
        {
            "rmse": math.sqrt(37 / 4),
            "pearson": np.corrcoef(labels, said)[0, 1],
            "spearman": np.corrcoef([1, 2.5, 2.5, 4], said)[0, 1],
        }
    )


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-PER I-PER O B-LOC B-LOC", [("PER", 0, 2), ("LOC", 3, 4), ("LOC", 4, 5)]),
        ("I-PER I-PER I-LOC O I-LOC", [("PER", 0, 2), ("LOC", 2, 3), ("LOC", 4, 5)]),
        ("S-PER B-PER E-PER I-PER", [("PER", 0, 1), ("PER", 1, 3), ("PER", 3, 4)]),
    ],
)
def test_entities(tags, expected):
    assert metrics.entities(tags.split()) == expected


def test_an_entity_counts_only_whole():
    true, said = [["B-PER", "I-PER", "O"], ["B-LOC"]], [["B-PER", "O", "B-LOC"], ["B-LOC"]]
    expected = {"precision": 1 / 3, "recall": 1 / 2, "f1": 0.4}
    assert metrics.entity_scores(true, said) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("The Eiffel Tower.", ["Louvre", "eiffel tower"], (1, 1)),
        ("tower in Paris", ["the Eiffel Tower"], (0, 0.4)),
        ("在北京。", ["北京"], (0, 0.8)),
        ("", [], (1, 1)),
        ("Paris", [], (0, 0)),
        ("", ["Paris"], (0, 0)),
    ],
)
def test_answers(answer, references, expected):
    assert metrics.answer_scores(answer, references) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reference", "near", "tokenizer"),
    [
        ("The cat sat on the mat.", "The cat sat on the rug.", "13a"),
        ("고양이가 매트 위에 조용히 앉아 있다", "고양이가 매트 위에 조용히 누워 있다", "13a"),
        ("那只猫坐在Anna的垫子上。", "那只猫坐在Anna的椅子上。", "zh"),
        ("猫がマットの上に座っている。", "犬がマットの上に座っている。", "char"),
        ("แมวนั่งอยู่บนเสื่อ", "หมานั่งอยู่บนเสื่อ", "char"),
    ],
)
def test_bleu_splits_each_script_as_is_usual_for_it(reference, near, tokenizer):
    assert metrics.translation_scores([reference], [reference])["bleu"] == pytest.approx(100)
    expected = sacrebleu.corpus_bleu([near], [[reference]], tokenize=tokenizer).score
    assert 30 < metrics.translation_scores([near], [reference])["bleu"] == expected


def test_perfect_short_outputs_score_in_full():
    texts = ["warm bread", "a map"]
    assert metrics.translation_scores(texts, texts) == pytest.approx({"bleu": 100, "chrf": 100})
