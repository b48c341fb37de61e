"""Tells a table's header row from the titles and notes above it."""

from collections.abc import Sequence, Set

from nebula.data.records import Place, column_key, quote

SEARCHED_ROWS = 30


def merit(names: Sequence[str], wanted: Set[str]) -> tuple[int, bool]:
    """Highest for the row with the most wanted names. A title may be one too, but stands alone."""
    keys = {column_key(name) for name in names} - {""}
    return len(wanted & keys), len(keys) > 1


def header_keys(names: Sequence[str], wanted: Set[str], place: Place) -> list[str]:
    keys = [column_key(name) for name in names]
    for key in keys:
        if key in wanted and keys.count(key) > 1:
            raise place.error(f"two columns are named {quote(key)}; rename one")
    return keys
