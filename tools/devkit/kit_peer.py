"""PyTorch's side of the kit's benchmark: `peer.py WORKLOAD.json DEVICE eager|compiled STEPS`.

It prints each precision's seconds for each step. A bare machine lacks transformers, so this is
its BertForSequenceClassification written out, with fused attention and fused AdamW.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.output = nn.Linear(width, width)
        self.widen = nn.Linear(width, config.intermediate_size)
        self.narrow = nn.Linear(config.intermediate_size, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Any) -> Any:
        heads = [
            projection(x).unflatten(-1, (self.config.num_attention_heads, -1)).transpose(1, 2)
            for projection in self.projections
        ]
        # No row is padded, and transformers then passes no mask either.
        rate = self.config.attention_probs_dropout_prob
        attended = functional.scaled_dot_product_attention(*heads, dropout_p=rate)
        x = self.norms[0](x + self.dropout(self.output(attended.transpose(1, 2).flatten(2))))
        return self.norms[1](x + self.dropout(self.narrow(functional.gelu(self.widen(x)))))


class Bert(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.words = nn.Embedding(config.vocab_size, width, config.pad_token_id)
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        self.types = nn.Embedding(config.type_vocab_size, width)
        self.encoder = nn.Sequential(
            nn.LayerNorm(width, config.layer_norm_eps),
            nn.Dropout(config.hidden_dropout_prob),
            *(Layer(config) for _ in range(config.num_hidden_layers)),
        )
        self.head = nn.Sequential(
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Dropout(config.hidden_dropout_prob),
            nn.Linear(width, 2),
        )

    def forward(self, ids: Any, labels: Any) -> Any:
        positions = self.positions(torch.arange(ids.shape[1], device=ids.device))
        x = self.encoder(self.words(ids) + self.types(torch.zeros_like(ids)) + positions)
        return functional.cross_entropy(self.head(x[:, 0]), labels)


def time_steps(workload: Any, device: str, mode: str, steps: int, precision: str) -> list[float]:
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    model = Bert(workload.config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True)
    forward = torch.compile(model) if mode == "compiled" else model
    ids = torch.randint(workload.config.vocab_size, [steps, workload.rows, workload.tokens])
    seconds = []
    for rows, labels in zip(ids, torch.randint(2, [steps, workload.rows]), strict=True):
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = forward(rows.to(device), labels.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        # Nebula also fetches each step's loss. This waits for the update, too.
        loss.item()
        seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    file, device, mode, steps = sys.argv[1:]
    workload = json.loads(Path(file).read_text(), object_hook=lambda keys: SimpleNamespace(**keys))
    names = ("fp32", "tf32", "bf16")
    print(
        json.dumps({name: time_steps(workload, device, mode, int(steps), name) for name in names})
    )


if __name__ == "__main__":
    main()
