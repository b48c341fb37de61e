"""Checks and times Nebula on this machine's GPU. Each part ends within eight minutes, and writes
its results and its log as it goes."""

import argparse
import sys
import tempfile
from pathlib import Path

import correctness
import timing
from part import FailedError, Part

PARTS = {"correctness": correctness.check, "speed": timing.compare, "variants": timing.vary}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--out", type=Path, default=Path("kit-results"), help="takes the results")
    parser.add_argument("--scratch", type=Path, help="a folder with 40 GB free, for the weights")
    parser.add_argument("--seconds", type=float, default=460, help="the limit of each part")
    parser.add_argument("--torch-device", default="cuda")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for name in arguments.only:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            try:
                part = Part(
                    name, arguments.out, Path(scratch), arguments.seconds, arguments.torch_device
                )
            except FailedError as fault:
                sys.exit(str(fault))
            PARTS[name](part)
            outcomes += [result["outcome"] for result in part.results.values()]
    counts = (f"{outcomes.count(kind)} {kind}" for kind in ("passed", "skipped", "FAILED"))
    print(f"{', '.join(counts)}; see {arguments.out}")
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
