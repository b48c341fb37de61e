"""Prints the project's requirements, with those of the extras and groups named as arguments."""

import sys
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
optional = settings["project"]["optional-dependencies"] | settings["dependency-groups"]
print(*settings["project"]["dependencies"], sep="\n")
for name in sys.argv[1:]:
    print(*optional[name], sep="\n")
