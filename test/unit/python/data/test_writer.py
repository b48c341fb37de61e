import hashlib
import random
from collections import Counter

import pytest
from safetensors.numpy import load_file

from nebula.data.writer import IGNORED, TensorLayout, write_split

LAYOUTS = {
    "ids": TensorLayout("sequence", padding=7),
    "labels": TensorLayout("sequence", IGNORED),
    "class": TensorLayout(),
    "value": TensorLayout(real=True),
}


@pytest.mark.parametrize(
    ("top", "ids_type", "labels_type"),
    [(127, "U8", "I8"), (128, "U8", "I16"), (256, "I16", "I16"), (32768, "I32", "I32")],
)
def test_the_safetensors_library_reads_back_every_row(tmp_path, top, ids_type, labels_type):
    draw = random.Random(top)
    rows = [[top, *draw.choices(range(10, top), k=draw.randint(0, 8))] for _ in range(1300)]
    examples = (
        {"ids": row, "labels": [IGNORED, *row[:-1]], "class": len(row), "value": [len(row) / 4]}
        for row in rows
    )
    path = tmp_path / "train.safetensors"
    entry = write_split(path, LAYOUTS, examples)

    tensors, lengths = load_file(path), [len(row) for row in rows]
    assert tensors["ids"].tolist() == [row + [7] * (9 - len(row)) for row in rows]
    assert tensors["labels"].tolist() == [
        [IGNORED, *row[:-1]] + [IGNORED] * (9 - len(row)) for row in rows
    ]
    assert tensors["class"].tolist() == tensors["lengths.sequence"].tolist() == lengths
    assert tensors["value"].tolist() == [[length / 4] for length in lengths]

    assert entry["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert entry["lengths"] == {"sequence": Counter(map(str, lengths))}
    assert entry["tensors"]["ids"] == {"dtype": ids_type, "shape": [1300, 9], "min": 7, "max": top}
    assert entry["tensors"]["labels"]["dtype"] == labels_type
    assert entry["tensors"]["labels"]["min"] == 10
    assert list(tmp_path.iterdir()) == [path]
