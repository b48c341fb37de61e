"""The one path from a run's checkpoints to model/ and adapter/; see docs/guides/export.md."""

from nebula.export.writing import is_written, write

__all__ = ["is_written", "write"]
