"""The C++ tools that `pip install` puts in this package's native/, and their launchers."""

import os
import signal
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

_BIN = Path(__file__).with_name("native") / "bin"


def expose() -> None:
    """Lets this process and its children find what pip installed."""
    # neb-run looks for CUDA's libraries beside each Python on PATH.
    path = os.environ.get("PATH") or os.defpath
    os.environ["PATH"] = os.pathsep.join([path, str(Path(sys.prefix, "bin"))])
    if not _BIN.is_dir():
        return
    os.environ.setdefault("NEBULA_BIN_DIR", str(_BIN))
    # The compiler looks on PATH for its linker, which a wheel carries.
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], str(_BIN)])
    if (openvino := find_spec("openvino")) and openvino.origin:
        libraries = Path(openvino.origin).with_name("libs")
        if libraries.is_dir():
            os.environ.setdefault("NEBULA_OPENVINO", str(libraries))


def _become(tool: str) -> NoReturn:
    """The tool takes this process over, so signals and mpirun's descriptors reach it."""
    expose()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(_BIN / tool, [tool, *sys.argv[1:]])


neb_compile = partial(_become, "neb-compile")
neb_opt = partial(_become, "neb-opt")
neb_run = partial(_become, "neb-run")
neb_translate = partial(_become, "neb-translate")
