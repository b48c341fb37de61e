"""How many tokens a model can take, from its configuration alone."""

from typing import Any, Literal

Side = Literal["encoder", "decoder"]

# These number positions from just after the padding id, so the table's first rows go unused.
_COUNT_FROM_PADDING = frozenset(
    {"camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke"}
    | {"markuplm", "prophetnet", "roberta", "roberta-prelayernorm", "xlm-roberta"}
    | {"xlm-roberta-xl", "xmod"}
)


def side_config(config: Any, side: Side) -> Any:
    """The part of a configuration that describes one side. A model of one stack is both."""
    part = getattr(config, side, None)
    config = part if hasattr(part, "model_type") else config
    return getattr(config, "text_config", None) or config


def limit(config: Any, side: Side) -> int | None:
    """The longest row that there are positions for, if they end."""
    config = side_config(config, side)
    keys = (f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len")
    rows: int = next((value for key in keys if (value := getattr(config, key, None))), 0)
    return rows - _unused_rows(config, side) if rows > 0 else None


def _unused_rows(config: Any, side: Side) -> int:
    if config.model_type == "mpnet":
        return 2  # its code fixes the padding id at 1
    if config.model_type not in _COUNT_FROM_PADDING:
        return 0
    # ProphetNet's decoder also looks up the position after each token.
    looks_ahead = config.model_type == "prophetnet" and side == "decoder"
    return int(config.pad_token_id or 0) + 1 + looks_ahead
