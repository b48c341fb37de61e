"""Runs the command that makes a published recipe's table and plot.

  tools/dev bench recipe low-rank-split --help

That is the file reproduce*.py of the example's folder, with examples/ on its import path.
"""

import os
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def main() -> None:
    scripts = {script.parent.name: script for script in sorted(EXAMPLES.glob("*/reproduce*.py"))}
    if len(sys.argv) < 2 or sys.argv[1] not in scripts:
        print(f"usage: tools/dev bench recipe {{{','.join(scripts)}}} ...", file=sys.stderr)
        sys.exit(2)
    paths = [EXAMPLES, EXAMPLES.parent / "frontends/python", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.execv(sys.executable, [sys.executable, str(scripts[sys.argv[1]]), *sys.argv[2:]])


if __name__ == "__main__":
    main()
