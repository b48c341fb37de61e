"""Parses the command line, runs a subcommand and turns its outcome into an exit status."""

import argparse
import importlib
import inspect
import os
import signal
from collections.abc import Sequence

from nebula import __version__, commands, console
from nebula.errors import NebulaError, Status, Stopped

# Nebula reports what it loads itself; these libraries would print over its progress.
_QUIET_LIBRARIES = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}


def main(argv: Sequence[str] | None = None) -> int:
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    arguments = _parser().parse_args(argv)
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
            f"this job needs the Python package {failure.name}; run `tools/dev build`, "
            "or install nebula with the extra [huggingface]"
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nebula", description="Train one model across clouds joined by slow links."
    )
    parser.add_argument("--version", action="version", version=f"nebula {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands.NAMES:
        module = importlib.import_module(f"nebula.commands.{name}")
        description = inspect.getdoc(module) or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(subparser)
        subparser.set_defaults(run=module.run)
    return parser
