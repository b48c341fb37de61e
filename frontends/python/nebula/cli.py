"""Parses the command line, runs a subcommand and turns its outcome into an exit status."""

import argparse
import importlib
import inspect
import os
import re
import signal
from collections.abc import Sequence

from nebula import __version__, commands, console, installed
from nebula.errors import NebulaError, Status, Stopped

# Nebula reports what it loads itself; these libraries would print over its progress.
_QUIET_LIBRARIES = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}

_EPILOG = """\
examples:
  nebula init sentence-transformers/all-MiniLM-L6-v2 reviews.csv
  nebula train job.toml --out runs/first
  nebula run job.toml --out runs/real
  nebula report runs/first

`nebula COMMAND --help` tells more. The exit status is 0 on success, 2 for a fault in the input,
75 if training has stopped and saved, and 1 for any other failure."""
_EXAMPLES = re.compile(r"^(?=examples?:$)", re.MULTILINE)


def main(argv: Sequence[str] | None = None) -> int:
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    console.drop_unwritable_messages()
    installed.expose()
    arguments = make_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except Stopped as stop:
        console.say(str(stop))
        return stop.status
    except NebulaError as failure:
        console.error(str(failure))
        return failure.status
    except ModuleNotFoundError as failure:
        console.error(
            f"this needs the Python package {failure.name}; install nebula with the extra "
            "[huggingface], or in a checkout run `tools/dev build`"
        )
        return Status.FAILURE
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as failure:
        console.error(str(failure))
        return Status.FAILURE
    except KeyboardInterrupt:
        console.say("Interrupted.")
        return Status.STOPPED
    return Status.OK


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nebula",
        description="Train one model across clouds joined by slow links.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"nebula {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands.NAMES:
        module = importlib.import_module(f"nebula.commands.{name}")
        description, *examples = _EXAMPLES.split(inspect.getdoc(module) or "")
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog="".join(examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(subparser)
        subparser.set_defaults(run=module.run)
    return parser
