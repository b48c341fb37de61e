"""Measures how much text a cloud can rebuild from the activations that it receives, by depth.

    NEBULA_DATA_DIR=... tools/dev bench text_recovery

The cloud has the pretrained model and some public text. At each depth it fits a ridge regression
from a token's activation to that token's embedding. For other text it then names the token whose
embedding is nearest to what the regression gives. It uses no context and no language model, so the
figures are a lower bound on what a cut gives away.

The texts are WikiText-2's validation and test sets (Merity et al. 2016), unless others are named.
"""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

MODELS = (
    "distilbert/distilgpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
ROW_TOKENS = 128
ROWS_AT_ONCE = 8
RIDGE = 1e-3  # for each token, on channels of unit variance
INT4_BLOCK = 32


def read_rows(tokenizer: Any, file: Path, tokens: int) -> Tensor:
    # WikiText's mark for a rare word is so common that it would be easy to guess.
    words = file.read_text(encoding="utf-8").replace("<unk>", "").split()[:tokens]
    ids = tokenizer(" ".join(words), add_special_tokens=False, verbose=False).input_ids
    if len(ids) < tokens:
        raise SystemExit(f"{file} has only {len(ids)} tokens, and {tokens} are needed")
    return torch.tensor(ids[: tokens - tokens % ROW_TOKENS]).view(-1, ROW_TOKENS)


def activations(model: Any, rows: Tensor) -> list[Tensor]:
    """[tokens, width] for the input of the first block, and for the output of each."""
    depth = model.config.num_hidden_layers
    blocks = next(
        module
        for module in model.modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    )
    # The last of `hidden_states` has been through the final norm, which comes after a cut.
    last: list[Tensor] = []
    hook = blocks[-1].register_forward_hook(
        lambda _block, _inputs, out: last.append(out[0] if isinstance(out, tuple) else out)
    )
    parts = [
        (*model(some, output_hidden_states=True).hidden_states[:depth], last.pop())
        for some in rows.split(ROWS_AT_ONCE)
    ]
    hook.remove()
    return [torch.cat(states).flatten(0, 1) for states in zip(*parts, strict=True)]


def like_int4(values: Tensor) -> Tensor:
    """As the codec: rotated blocks, 16 levels that clip nothing, and a dither that is taken off."""
    rotation = torch.ones(1, 1)
    while len(rotation) < INT4_BLOCK:
        rotation = torch.kron(rotation, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5)
    rotation *= torch.randint(2, [INT4_BLOCK, 1]) * 2 - 1
    blocks = values.reshape(-1, INT4_BLOCK) @ rotation
    step = blocks.abs().amax(1, keepdim=True) / 7.5
    dither = torch.rand_like(blocks)
    codes = (blocks / step - 0.5 + dither).floor()
    return ((codes + 1 - dither) * step @ rotation.T).view_as(values)


@dataclass(frozen=True)
class Texts:
    embeddings: Tensor  # centred, and of unit length
    public: Tensor  # token ids
    private: Tensor

    def recovered(self, known: Tensor, received: Tensor) -> float:
        """The share of private tokens that are named rightly, given both texts' activations."""
        # A few tokens have huge activations, and would otherwise decide the fit.
        known, received = (functional.normalize(x.double(), dim=1) for x in (known, received))
        deviation, mean = torch.std_mean(known, dim=0)
        known, received = (known - mean) / deviation, (received - mean) / deviation
        targets = self.embeddings[self.public].double()
        gram = known.T @ known + RIDGE * len(known) * torch.eye(known.shape[1])
        guesses = received @ torch.linalg.solve(gram, known.T @ targets) + targets.mean(0)
        named = (guesses.float() @ self.embeddings.T).argmax(1)
        return (named == self.private).float().mean().item()

    def guessed(self) -> float:
        """The same for always naming the public text's commonest token."""
        return (self.private == self.public.mode().values).float().mean().item()


def measure(name: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    public = read_rows(tokenizer, arguments.public, arguments.public_tokens)
    private = read_rows(tokenizer, arguments.private, arguments.private_tokens)
    table = model.get_input_embeddings().weight
    texts = Texts(functional.normalize(table - table.mean(0)), public.flatten(), private.flatten())

    print(f"\n{name}: guessing the commonest token gives {texts.guessed():.0%}\n")
    print("| After block | Exact | After int4 |\n| --- | --- | --- |")
    depths = zip(activations(model, public), activations(model, private), strict=True)
    for depth, (known, received) in enumerate(depths):
        exact = texts.recovered(known, received)
        rounded = texts.recovered(like_int4(known), like_int4(received))
        print(f"| {depth} | {exact:.0%} | {rounded:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    wikitext = Path(os.environ.get("NEBULA_DATA_DIR", "."), "mono/wikitext-2")
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--public", type=Path, default=wikitext / "valid.txt", help="to fit on")
    parser.add_argument("--private", type=Path, default=wikitext / "test.txt", help="to rebuild")
    parser.add_argument("--public-tokens", type=int, default=6144)
    parser.add_argument("--private-tokens", type=int, default=1024)
    arguments = parser.parse_args()
    for file in (arguments.public, arguments.private):
        if not file.is_file():
            parser.error(f"there is no file {file}; set NEBULA_DATA_DIR, or name another text")
    with torch.inference_mode():
        for name in arguments.models:
            measure(name, arguments)


if __name__ == "__main__":
    main()
