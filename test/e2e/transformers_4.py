"""Runs models in transformers 4.57, as serving tools pin it, in a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

import families

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PACKAGES = Path(os.environ.get("NEBULA_TRANSFORMERS_4") or _CACHE / "nebula/transformers4")

AUTO_PEFT_CLASSES = {
    "classification": peft.AutoPeftModelForSequenceClassification,
    "regression": peft.AutoPeftModelForSequenceClassification,
    "token-classification": peft.AutoPeftModelForTokenClassification,
    "question-answering": peft.AutoPeftModelForQuestionAnswering,
    "masked-lm": peft.AutoPeftModel,
    "causal-lm": peft.AutoPeftModelForCausalLM,
    "seq2seq": peft.AutoPeftModelForSeq2SeqLM,
}


def logits(model, rows):
    """Those of the real tokens, as one vector."""
    inputs = {name: rows[name] for name in rows if name.endswith(("_ids", "_mask"))}
    with torch.no_grad():
        outputs = model.eval()(**inputs)
    is_real = rows["labels"] != -100 if "decoder_input_ids" in rows else rows["attention_mask"] == 1
    parts = [outputs[name] for name in outputs if name.endswith("logits")]
    return torch.cat([(x[is_real] if x.shape[:2] == is_real.shape else x).ravel() for x in parts])


def load(family, folder):
    if (folder / "adapter_config.json").is_file():
        return AUTO_PEFT_CLASSES[family.task].from_pretrained(folder, attn_implementation="eager")
    model, report = families.AUTO_CLASSES[family.task].from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


class Remote:
    def __init__(self, process):
        self._process = process

    def save(self, family, folder):
        """Writes the family's model as transformers 4 does, like most models on the hub."""
        self._call("save", family, folder)

    def logits(self, family, folder):
        self._call("logits", family, folder)
        return load_file(folder.with_suffix(".logits"))["logits"]

    def _call(self, action, family, folder):
        request = json.dumps([action, asdict(family), str(folder)])
        print(request, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"


@contextmanager
def started():
    environment = os.environ | {"PYTHONPATH": str(PACKAGES)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], env=environment, **pipes) as process:
        yield Remote(process)


def _serve():
    assert families.transformers.__version__.startswith("4.57.")
    for line in sys.stdin:
        action, description, folder = json.loads(line)
        family, folder = families.Family(**description), Path(folder)
        try:
            if action == "save":
                family.save(folder)
            else:
                values = logits(load(family, folder), family.rows())
                save_file({"logits": values}, folder.with_suffix(".logits"))
            print("done", flush=True)
        except Exception as failure:  # The other families are still to be served.
            print(json.dumps(repr(failure)), flush=True)


if __name__ == "__main__":
    _serve()
