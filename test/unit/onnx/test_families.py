"""Small models of each family, from both of PyTorch's exporters, against PyTorch.

Speed rests on raising, so each case also checks that no composite is left as loose arithmetic.
"""

import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest

LAYERS = 2
BERT_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
LLAMA_SIZES = BERT_SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
T5_SIZES = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": LAYERS, "num_heads": 2}
BART_SIZES = {"d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", LAYERS), ("attention_heads", 2), ("ffn_dim", 24)]
}


@dataclass
class Family:
    head: str
    config: dict = field(default_factory=lambda: BERT_SIZES)
    # Whether the scores have a bias by relative position, which needs a matrix.
    position_bias: bool = False

    @property
    def attentions(self):
        return LAYERS * (3 if self.head == "Seq2SeqLM" else 1)

    @property
    def causal_attentions(self):
        return LAYERS if self.head in ("CausalLM", "Seq2SeqLM") else 0


CLASSIFIER = "SequenceClassification"
FAMILIES = {
    "bert": Family(CLASSIFIER),
    "distilbert": Family(CLASSIFIER, {"dim": 16, "n_layers": LAYERS, "n_heads": 2}),
    "roberta": Family("MaskedLM"),
    "xlm-roberta": Family("TokenClassification"),
    "gpt2": Family("CausalLM", {"n_embd": 16, "n_layer": LAYERS, "n_head": 2}),
    "llama": Family("CausalLM", LLAMA_SIZES),
    "t5": Family("Seq2SeqLM", T5_SIZES, position_bias=True),
}
RELATIVES = {
    "albert": Family(CLASSIFIER),
    "bart": Family("Seq2SeqLM", BART_SIZES),
    "bloom": Family("CausalLM", {"hidden_size": 16, "n_layer": LAYERS, "n_head": 2}),
    "electra": Family(CLASSIFIER),
    "gemma": Family("CausalLM", LLAMA_SIZES),
    "gpt_neox": Family("CausalLM"),
    "gptj": Family("CausalLM", {"n_embd": 16, "n_layer": LAYERS, "n_head": 2, "rotary_dim": 4}),
    "mistral": Family("CausalLM", LLAMA_SIZES),
    "mpnet": Family(CLASSIFIER, position_bias=True),
    "mt5": Family("Seq2SeqLM", T5_SIZES, position_bias=True),
    "opt": Family("CausalLM", BERT_SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "phi": Family("CausalLM"),
    "qwen3": Family("CausalLM", LLAMA_SIZES),
}


def make_inputs(family, rows, length):
    random = np.random.default_rng(0)
    lengths = np.maximum(length - 2 * np.arange(rows), 1)
    inputs = {
        "input_ids": random.integers(3, 50, (rows, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
    }
    if family.head == "Seq2SeqLM":
        inputs["decoder_input_ids"] = random.integers(3, 50, (rows, length + 2))
    return inputs


def export(name, family, path, *, attention, exporter, opset, training):
    """Writes the model to `path`, and returns a function that runs it without dropout."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, vocab_size=50, use_cache=False, pad_token_id=1, **family.config
    )
    model = getattr(transformers, f"AutoModelFor{family.head}").from_config(
        config, attn_implementation=attention
    )
    # Fresh norms and biases are all alike, and would hide one that was dropped or swapped.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    inputs = make_inputs(family, 3, 7)

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask, decoder_input_ids=None):
            tensors = (input_ids, attention_mask, decoder_input_ids)
            return self.model(**dict(zip(inputs, tensors, strict=False))).logits

    axes = {key: {0: "batch", 1: "target" if "decoder" in key else "sequence"} for key in inputs}
    mode = torch.onnx.TrainingMode.TRAINING if training else torch.onnx.TrainingMode.EVAL
    options = {
        "script": {"dynamic_axes": axes, "training": mode, "do_constant_folding": not training},
        "dynamo": {"dynamic_shapes": axes, "optimize": not training, "verbose": False},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Logits().train(training),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=["logits"],
            opset_version=opset,
            dynamo=exporter == "dynamo",
            **options[exporter],
        )
    model.eval()

    def predict(inputs):
        with torch.no_grad():
            tensors = {key: torch.from_numpy(values) for key, values in inputs.items()}
            return {"logits": model(**tensors).logits.numpy()}

    return predict


def check_raised(outcome, family):
    attentions = outcome.lines("attention")
    assert len(attentions) == family.attentions
    assert sum("causal" in line for line in attentions) == family.causal_attentions
    for loose in ["softmax", "unary erf", "unary sqrt", "unary rsqrt", "unary sigmoid", "reduce"]:
        assert outcome.lines(loose) == []
    # A classifier's pooler has the only tanh that is not part of a GELU.
    assert outcome.count("unary tanh") <= (family.head == CLASSIFIER)


def case(name, attention, exporter, opset, mode, marks=()):
    values = (name, attention, exporter, opset, mode)
    return pytest.param(*values, id="-".join(map(str, values)), marks=marks)


QUICK = [
    *((name, "eager", "script", 18, "train") for name in FAMILIES),
    ("bert", "sdpa", "script", 14, "eval"),
    ("gpt2", "eager", "script", 14, "eval"),
    ("t5", "sdpa", "script", 18, "train"),
    ("gpt2", "sdpa", "dynamo", 20, "train"),
]
SLOW = [
    *((name, "eager", "script", 14, "eval") for name in FAMILIES),
    *((name, "sdpa", "script", 14, "train") for name in FAMILIES),
    # PyTorch cannot export T5 with the `Attention` operator.
    *((name, "sdpa", "dynamo", 23, "eval") for name in FAMILIES if name != "t5"),
    *((name, "eager", "script", 18, "train") for name in RELATIVES),
    *((name, "eager", "dynamo", 18, "train") for name in FAMILIES),
]
CASES = [case(*values) for values in QUICK] + [
    case(*values, marks=pytest.mark.soak) for values in SLOW if values not in QUICK
]


@pytest.mark.parametrize(("name", "attention", "exporter", "opset", "mode"), CASES)
def test_family(run_onnx, tmp_path, name, attention, exporter, opset, mode):
    family, path = (FAMILIES | RELATIVES)[name], tmp_path / "model.onnx"
    predict = export(
        name,
        family,
        path,
        attention=attention,
        exporter=exporter,
        opset=opset,
        training=mode == "train",
    )

    # Neither size is the traced one, and 70 x 70 is too large for a mask to fold.
    for rows, length in [(1, 5), (2, 70)]:
        inputs = make_inputs(family, rows, length)
        outcome = run_onnx(path, inputs)
        outcome.assert_matches(predict(inputs), rtol=1e-4, atol=1e-4)
        check_raised(outcome, family)
    if not family.position_bias:
        squares = [line for line in outcome.ir.splitlines() if "70x70" in line or "72x72" in line]
        assert all("neb.broadcast" in line or "neb.attention" in line for line in squares)

    # Raising keeps every dropout's mask.
    inputs = make_inputs(family, 2, 6)
    dropped = run_onnx(path, inputs | {"row_keys": np.array([11, 12], np.int32)})
    dropped.assert_matches(dropped.imported, rtol=1e-4, atol=1e-4)
    check_raised(dropped, family)
