"""Rows that cannot be read or learned from: an error, unless the job says to leave them out."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nebula.data.records import Place, RowError


class BrokenRows:
    def __init__(self, *, skips: bool = False) -> None:
        self._skips = skips
        # By place, because a file is read more than once.
        self._skipped: dict[Path, dict[Place, str]] = defaultdict(dict)

    def meet(self, place: Place, fault: str) -> None:
        """If this returns, the reader goes on with the next row."""
        if not self._skips:
            raise place.error(
                f"{fault}. To leave out all broken rows, set skip_broken_rows = true under [data] "
                "(`nebula init` takes --skip-broken-rows)"
            )
        self._skipped[place.path][place] = fault

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Around a task's work on one row. If rows are skipped, a fault in it ends that work."""
        try:
            yield
        except RowError as error:
            if not self._skips:
                raise
            self.meet(error.place, error.fault)

    def places(self, path: Path) -> list[Place]:
        return list(self._skipped[path])

    def check_share(self, path: Path, whole_rows: int) -> None:
        """Where most rows seem broken, it is the file that is misread."""
        skipped = self._skipped[path]
        if len(skipped) > whole_rows:
            place, fault = next(iter(skipped.items()))
            raise place.error(
                f"{fault}. {len(skipped):,} of the file's {len(skipped) + whole_rows:,} rows are "
                "broken, which is too many for skip_broken_rows"
            )
