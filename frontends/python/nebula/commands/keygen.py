"""Make a cloud's private key, and print its public half for the job's cloud.public_key.

The owner of a cloud runs this so that whoever compiles the job never holds the key.

example:
  nebula keygen rented.pem
"""

import argparse
from pathlib import Path

from nebula import tools


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="for the key; one there is kept")


def run(arguments: argparse.Namespace) -> None:
    print(tools.run("neb-run", f"--keygen={arguments.file}"), end="")
