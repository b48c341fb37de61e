"""Every command's help ends with examples that its parser takes."""

import shlex
import tomllib
from pathlib import Path

import pytest

from nebula import __version__, commands, tools
from nebula.cli import main, make_parser


def printed(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(arguments)
    assert end.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", [[], *([name] for name in commands.NAMES)], ids=str)
def test_the_examples_parse(command, capsys):
    options, _, examples = printed(capsys, *command, "--help").partition("\nexample")
    assert "--help" in options
    lines = [shlex.split(line) for line in examples.splitlines() if line.startswith("  nebula ")]
    for words in lines:
        make_parser().parse_args(words[1:])


def test_the_versions_agree(capsys):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert printed(capsys, "--version") == f"nebula {project['version']}\n"
    for tool in ("neb-compile", "neb-opt", "neb-run", "neb-translate"):
        assert tools.run(tool, "--version") == f"{tool} {__version__}\n"
