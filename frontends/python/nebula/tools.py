"""Finds and runs the C++ tools."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from nebula import console, processes
from nebula.errors import NebulaError, from_status


def find(name: str) -> Path:
    """Looks in NEBULA_BIN_DIR, then beside this interpreter, then on PATH."""
    folders = [os.environ.get("NEBULA_BIN_DIR"), str(Path(sys.executable).parent)]
    search = os.pathsep.join(filter(None, [*folders, os.environ.get("PATH")]))
    if found := shutil.which(name, path=search):
        return Path(found)
    raise NebulaError(f"cannot find {name}; run `tools/dev build`, or set NEBULA_BIN_DIR")


def run(name: str, *arguments: str | Path) -> str:
    """Returns a tool's stdout. Its notes are shown, and its failure becomes ours."""
    result = subprocess.run(
        [find(name), *arguments],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
        preexec_fn=partial(processes.die_with, os.getpid()),
    )
    message = result.stderr.strip()
    if result.returncode != 0:
        message = message.removeprefix("error: ") or _describe_exit(name, result.returncode)
        raise from_status(result.returncode, message)
    if message:
        console.say(message)
    return result.stdout


def _describe_exit(name: str, status: int) -> str:
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{name} ended without a message ({cause})"
