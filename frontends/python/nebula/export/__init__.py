"""The one path from a run's checkpoints to model/ and adapter/. docs/guides/export.md describes it."""

from nebula.export.writing import is_written, write

__all__ = ["is_written", "write"]
