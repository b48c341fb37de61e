"""Pretrained models cut down for two cores: their first layers, and only the tokens in use."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nebula import cache
from nebula.data.readers import read_table
from nebula.errors import InputError

# For each file, the columns that hold text.
Texts = Mapping[Path, Sequence[str]]


def shrink(source: str, layers: int, texts: Texts, tokens: int) -> Path:
    """A Hugging Face folder in Nebula's cache, for an encoder with a SentencePiece tokenizer.

    It keeps the `tokens` pieces that `texts` use most and all their characters, so a rarer word
    falls into shorter pieces. The same `source`, `texts` and `tokens` give the same vocabulary.
    """
    key = [source, layers, [(cache.file_digest(file), texts[file]) for file in texts], tokens]
    return cache.entry("shrunk", key, lambda out: _write(source, layers, texts, tokens, out))


def read_texts(texts: Texts) -> list[str]:
    return [
        str(record.fields[column]).strip()
        for file, columns in texts.items()
        for record in read_table(file, None, set(columns)).records
        for column in columns
    ]


def _write(source: str, layers: int, texts: Texts, tokens: int, out: Path) -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole = transformers.AutoTokenizer.from_pretrained(source)
    description = json.loads(whole.backend_tokenizer.to_str())
    if description["model"]["type"] != "Unigram":
        raise InputError(f"{source} has no SentencePiece tokenizer, so it cannot be trimmed")
    kept = _choose_tokens(whole, read_texts(texts), tokens)
    tokenizer = _trim_tokenizer(whole, description, kept)
    tokenizer.save_pretrained(out)

    model = transformers.AutoModel.from_pretrained(source, num_hidden_layers=layers)
    table = model.get_input_embeddings().weight[kept]
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(table))
    model.config.update({"vocab_size": len(kept), "pad_token_id": tokenizer.pad_token_id})
    model.save_pretrained(out)


def _choose_tokens(tokenizer: Any, texts: Sequence[str], count: int) -> list[int]:
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    uses = Counter(token for ids in encoded for token in ids)
    characters = {
        character for piece in tokenizer.convert_ids_to_tokens(list(uses)) for character in piece
    }
    spelling = tokenizer.convert_tokens_to_ids(list(characters))
    common = (token for token, _ in uses.most_common(count))
    return sorted({*tokenizer.all_special_ids, *spelling, *common})


def _trim_tokenizer(whole: Any, description: dict[str, Any], kept: Iterable[int]) -> Any:
    import tokenizers
    import transformers

    new_id = {old: new for new, old in enumerate(kept)}
    model = description["model"]
    model["vocab"] = [model["vocab"][old] for old in new_id]
    model["unk_id"] = new_id[model["unk_id"]]
    for token in description["added_tokens"]:
        token["id"] = new_id[token["id"]]
    for token in description["post_processor"]["special_tokens"].values():
        token["ids"] = [new_id[old] for old in token["ids"]]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(description)),
        model_max_length=whole.model_max_length,
        **whole.special_tokens_map,
    )
