"""Tiny Hugging Face models with random weights, and padded rows of unequal length for each."""

from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 61
CLASSES = 3
ROWS = 20
LENGTH = 24
TARGET_LENGTH = 9

AUTO_CLASSES = {
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "token-classification": transformers.AutoModelForTokenClassification,
    "question-answering": transformers.AutoModelForQuestionAnswering,
    "masked-lm": transformers.AutoModelForMaskedLM,
    "causal-lm": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}


@dataclass(frozen=True)
class Family:
    model_type: str
    task: str
    config: dict = field(default_factory=dict)
    token_types: bool = False

    def __str__(self):
        return f"{self.model_type}-{self.task}"

    def build(self):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        tokens = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
        classes = 1 if self.task == "regression" else CLASSES
        head = {} if self.task == "question-answering" else {"num_labels": classes}
        config = transformers.AutoConfig.for_model(
            self.model_type, **(sizes | tokens | head | self.config)
        )
        torch.manual_seed(0)
        model = AUTO_CLASSES[self.task].from_config(config, attn_implementation="eager")
        # Fresh biases are 0, scales 1 and attention nearly uniform, which would hide mistakes.
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.1 * torch.randn_like(weight)
        return model.eval()

    def rows(self):
        """The tensors of a data file."""
        torch.manual_seed(1)
        lengths = torch.randint(2, LENGTH, [ROWS])
        lengths[0] = LENGTH
        real = torch.arange(LENGTH) < lengths[:, None]
        ids = torch.randint(3, VOCABULARY, [ROWS, LENGTH]).where(real, 1)
        # The padding token, attended to: its row of the embedding must still get no gradient.
        ids[0, 3] = 1
        rows = {"input_ids": ids, "attention_mask": real.long(), "lengths.sequence": lengths}
        if self.token_types:
            rows["token_type_ids"] = (real & (torch.arange(LENGTH) >= lengths[:, None] // 2)).long()
        return rows | self._targets(ids, real, lengths)

    def _targets(self, ids, real, lengths):
        match self.task:
            case "classification":
                return {"labels": torch.arange(ROWS) % CLASSES}
            case "regression":
                return {"labels": torch.randn(ROWS, 1)}
            case "token-classification":
                return {"labels": (ids % CLASSES).where(real, -100)}
            case "question-answering":
                return {"labels": torch.stack([lengths // 3, lengths - 1], dim=1)}
            case "masked-lm":
                return {"labels": ids.where(real & (torch.rand(ids.shape) < 0.4), -100)}
            case "causal-lm":
                return {"labels": ids.where(real, -100)}
        lengths = torch.randint(1, TARGET_LENGTH + 1, [ROWS])
        lengths[1] = TARGET_LENGTH
        real = torch.arange(TARGET_LENGTH) < lengths[:, None]
        targets = torch.randint(3, VOCABULARY, real.shape)
        shifted = torch.cat([torch.zeros(ROWS, 1, dtype=torch.long), targets[:, :-1]], dim=1)
        return {
            "decoder_input_ids": shifted.where(real, 1),
            "labels": targets.where(real, -100),
            "lengths.target_sequence": lengths,
        }

    def save(self, folder):
        self.build().save_pretrained(folder / "model")
        save_file(self.rows(), folder / "rows.safetensors")


_SMALL = {"intermediate_size": 48, "max_position_embeddings": 32}
_T5 = {"d_kv": 8, "d_ff": 48, "decoder_start_token_id": 0, "num_decoder_layers": 2}

BERT = Family("bert", "classification", _SMALL | {"num_hidden_layers": 3}, token_types=True)
GPT2 = Family("gpt2", "causal-lm", {"n_positions": 32, "num_hidden_layers": 3})
LLAMA = Family("llama", "causal-lm", _SMALL | {"num_key_value_heads": 2})

# The families that the importer was written against, each with another task's head.
SUPPORTED = [
    Family("distilbert", "question-answering", {"hidden_dim": 48}),
    Family("roberta", "masked-lm", _SMALL),
    Family("xlm-roberta", "token-classification", _SMALL),
    LLAMA,
    Family("t5", "seq2seq", _T5 | {"relative_attention_max_distance": 20}),
]

_BART = {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "encoder_layers": 2, "decoder_layers": 2}

# Families that no code was aimed at.
RELATIVES = [
    Family("albert", "regression", _SMALL | {"embedding_size": 16}, token_types=True),
    Family("gpt_neox", "causal-lm", _SMALL),
    Family("bart", "seq2seq", _BART | {"decoder_attention_heads": 4}),
]
MORE_RELATIVES = [
    Family("electra", "classification", _SMALL | {"embedding_size": 16}),
    Family("mpnet", "classification", _SMALL),
    Family("deberta-v2", "classification", _SMALL | {"pooler_hidden_size": 32}),
    Family("modernbert", "masked-lm", _SMALL | {"local_attention": 8}),
    Family("gpt2", "classification", {"n_positions": 32}),
    Family("qwen2", "causal-lm", _SMALL | {"num_key_value_heads": 1}),
    Family("qwen3", "causal-lm", _SMALL | {"num_key_value_heads": 2, "head_dim": 8}),
    Family("gemma2", "causal-lm", _SMALL | {"num_key_value_heads": 2, "head_dim": 8}),
    Family("mistral", "causal-lm", _SMALL | {"num_key_value_heads": 2, "sliding_window": 6}),
    Family("opt", "causal-lm", {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    Family("bloom", "causal-lm"),
    Family("cohere", "causal-lm", _SMALL | {"num_key_value_heads": 2}),  # Its trace is invalid.
    Family("phi", "causal-lm", _SMALL),
    Family("t5", "seq2seq", _T5 | {"feed_forward_proj": "gated-gelu"}),
]

_GROUPED = _SMALL | {"num_key_value_heads": 2, "head_dim": 8}
_ROUTED = _GROUPED | {"num_experts_per_tok": 2}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
_LINEAR = _GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 6, "moe_intermediate_size": 32}
_SHARED = {"shared_expert_intermediate_size": 16}

MIXTRAL = Family("mixtral", "causal-lm", _ROUTED | _BALANCED | {"num_local_experts": 4})
# With experts, short convolutions or linear attention.
NEWER = [
    Family("qwen3_moe", "causal-lm", _QWEN_EXPERTS | {"norm_topk_prob": True}),
    MIXTRAL,
    Family("gpt_oss", "causal-lm", _ROUTED | {"num_local_experts": 4, "sliding_window": 6}),
    Family("qwen3_5_text", "causal-lm", _LINEAR),
]
NEWER_RELATIVES = [
    Family("qwen3_next", "causal-lm", _LINEAR | _QWEN_EXPERTS | _SHARED | _BALANCED),
    Family("lfm2", "causal-lm", _GROUPED | {"layer_types": ["conv", "full_attention"]}),
    Family("granitemoe", "causal-lm", _ROUTED | {"num_local_experts": 4}),
    Family("olmoe", "causal-lm", _ROUTED | {"num_experts": 4}),
    Family("olmo_hybrid", "causal-lm", _LINEAR),
    Family("qwen2_moe", "classification", _QWEN_EXPERTS | _SHARED),
]
