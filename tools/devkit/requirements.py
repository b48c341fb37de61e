"""Prints the requirements of the extras and groups named as arguments; `project` has its own."""

import sys
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
groups = settings["project"]["optional-dependencies"] | settings["dependency-groups"]
groups["project"] = settings["project"]["dependencies"]
for name in sys.argv[1:]:
    print(*groups[name], sep="\n")
