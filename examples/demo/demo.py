"""Teaches a small transformer to spell from Nebula's own manual, across two local clouds.

`tools/dev demo` runs this. Its arguments go to `nebula train`, as in `--set train.steps=50`.
"""

import json
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from safetensors.numpy import save_file

import transformer
from transformer import CONTEXT

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build/demo"
ALPHABET = " abcdefghijklmnopqrstuvwxyz,."
PROMPT = "each cloud "

Tensors = dict[str, NDArray[Any]]


def read_sentences() -> list[str]:
    """The prose of the manual and the licence, without code and tables."""
    files = [ROOT / "LICENSE", *sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*/*.md"))]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files).lower()
    text = re.sub(r"(?s:```.*?```)|`[^`]*`|(?m:^[|#].*$)", "", text)
    text = " ".join(re.sub(f"[^{ALPHABET}]", " ", text).split())
    return [f"{sentence}. " for sentence in text.split(". ")]


def cut_into_rows(sentences: list[str], stride: int) -> Tensors:
    ids = np.array([ALPHABET.index(letter) for letter in "".join(sentences)], np.uint8)
    rows = np.lib.stride_tricks.sliding_window_view(ids, CONTEXT + 1)[::stride]
    return {"text": rows[:, :-1].copy(), "labels": rows[:, 1:].copy()}


class Model:
    """Runs an ONNX file with the onnx package, so that Nebula does not mark its own work."""

    def __init__(self, file: Path) -> None:
        self._evaluator = ReferenceEvaluator(onnx.load(file))

    def log_probabilities(self, text: NDArray[Any]) -> NDArray[Any]:
        (logits,) = self._evaluator.run(None, {"text": text.astype(np.int64)})
        return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)

    def loss(self, rows: Tensors) -> float:
        chosen = rows["labels"][..., None].astype(np.int64)
        return -float(np.take_along_axis(self.log_probabilities(rows["text"]), chosen, -1).mean())

    def write(self, length: int) -> str:
        random = np.random.default_rng(0)
        ids = [ALPHABET.index(letter) for letter in PROMPT]
        while len(ids) < length:
            window = ids[-CONTEXT:]
            row = np.pad(window, (0, CONTEXT - len(window)))
            odds = np.exp(2 * self.log_probabilities(row[None])[0, len(window) - 1])
            ids.append(random.choice(len(ALPHABET), p=odds / odds.sum()))
        return "".join(ALPHABET[index] for index in ids)


def report(held_out: Tensors) -> None:
    before, after = Model(FOLDER / "model.onnx"), Model(FOLDER / "run/model/model.onnx")
    steps = [json.loads(line) for line in (FOLDER / "run/metrics.jsonl").read_text().splitlines()]
    megabytes = sum(step["wire_bytes"] for step in steps) / 1e6
    seconds = sum(step["seconds"] for step in steps)
    print("\nWhat it learned")
    print(
        f"  Loss on sentences that it never saw: {before.loss(held_out):.2f} before, "
        f"{after.loss(held_out):.2f} after (nats per character)."
    )
    for label, text in (("Before", before.write(70)), ("After", after.write(200))):
        print(textwrap.indent(textwrap.fill(f'{label}, it wrote: "{text}"', 92), "  "))
    print("What the link carried")
    print(f"  {megabytes:.1f} MB of activations and gradients, in {len(steps)} steps", end="")
    print(f" and {seconds:.0f} s.")
    print(f"The job, its metrics and the trained model are in {FOLDER}")


def main() -> int:
    sentences = read_sentences()
    held_out = cut_into_rows(sentences[::10], stride=CONTEXT)
    del sentences[::10]

    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    save_file(cut_into_rows(sentences, stride=3), FOLDER / "train.safetensors")
    save_file(held_out, FOLDER / "eval.safetensors")
    onnx.save(transformer.build(len(ALPHABET)), FOLDER / "model.onnx")
    shutil.copy(Path(__file__).with_name("job.toml"), FOLDER)

    characters = sum(map(len, sentences))
    print(f"Training a transformer on {characters:,} characters of Nebula's manual.", flush=True)
    command = ["nebula", "train", FOLDER / "job.toml", "--out", FOLDER / "run", *sys.argv[1:]]
    with subprocess.Popen(command) as training:
        try:
            training.wait()
        except KeyboardInterrupt:
            training.wait()  # It heard Ctrl-C too, and is saving.
    if training.returncode == 0:
        report(held_out)
    return training.returncode


if __name__ == "__main__":
    sys.exit(main())
