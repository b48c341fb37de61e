import pytest

from harness import read_lines, tool


@pytest.fixture
def double(monkeypatch, tmp_path):
    """Puts the test double in place of CUDA. Calling it gives the counts of each process so far."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tool("neb-run").parents[1] / "test/cuda-double"))
    monkeypatch.setenv("NEBULA_DOUBLE_COUNTS", str(tmp_path / "counts.jsonl"))
    return lambda: read_lines(tmp_path / "counts.jsonl")
