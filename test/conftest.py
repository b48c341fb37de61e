"""What every Python test needs: the built tools, and the public data sets where they exist."""

import os
import signal
from pathlib import Path

import pytest

os.environ.setdefault("NEBULA_BIN_DIR", str(Path(__file__).parents[1] / "build/bin"))
# Test models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Under `nohup` or `&`, commands would inherit that these are ignored, and a test that stops one
# would wait for ever. A handler that does nothing is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tests out of the user's cache, and shares exports among the tests of one run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEBULA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("NEBULA_DATA_DIR"):
        pytest.skip("set NEBULA_DATA_DIR to a folder with the public data sets")
    return Path(os.environ["NEBULA_DATA_DIR"]).absolute()
