"""Runs clang-tidy over the built C++, skipping files that passed with the same inputs before."""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
CLANG_TIDY = "clang-tidy-22"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def compile_commands() -> dict[Path, str]:
    """The command of each source file that is ours, not generated."""
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    return {file: command for file, command in commands.items() if BUILD not in file.parents}


def included_files() -> dict[str, list[str]]:
    """What was read to compile each object file."""
    included = {}
    for record in output_of("ninja", "-C", BUILD, "-t", "deps").strip().split("\n\n"):
        heading, *files = record.splitlines()
        if heading.endswith("(VALID)"):
            target = heading.partition(": ")[0]
            included[target] = [os.path.normpath(BUILD / file.strip()) for file in files]
    return included


@functools.cache
def fingerprint(file: str) -> bytes:
    """The same in every clone. A precompiled header is not, but its sources are listed too."""
    path = Path(file)
    content = path.read_bytes() if path.exists() and path.suffix != ".pch" else b""
    return hashlib.sha256(content.replace(bytes(ROOT), b"")).digest()


def passes(source: Path, stamp: Path | None) -> bool:
    if stamp and stamp.exists():
        return True
    result = subprocess.run(
        [CLANG_TIDY, "--quiet", "-p", BUILD, source], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
    elif stamp:
        stamp.touch()
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="folder that remembers passes")
    cache: Path = parser.parse_args().cache
    cache.mkdir(parents=True, exist_ok=True)

    commands, included = compile_commands(), included_files()
    version = output_of(CLANG_TIDY, "--version")

    def stamp(source: Path) -> Path | None:
        words = shlex.split(commands[source])
        target = words[words.index("-o") + 1]
        if target not in included:
            return None
        key = hashlib.sha256((version + commands[source].replace(str(ROOT), "")).encode())
        settings = (folder / ".clang-tidy" for folder in source.parents)
        for file in [*included[target], *(str(path) for path in settings if path.exists())]:
            key.update(fingerprint(file))
        return cache / key.hexdigest()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, commands, map(stamp, commands)))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
