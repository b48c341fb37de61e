"""The manual's links hold, its references are current, and the tour shows what the passes do."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

from harness import tool

ROOT = Path(__file__).parents[3]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")]


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([^)#]+)", (ROOT / "docs/README.md").read_text())
    assert {ROOT / "docs" / page for page in listed} == set(ROOT.glob("docs/*/*.md"))


def test_the_references_are_current():
    for page, text in runpy.run_path(str(ROOT / "tools/devkit/references.py"))["pages"]().items():
        assert page.read_text() == text, "run tools/devkit/references.py"


def test_the_tour_is_what_the_passes_print():
    tour = (ROOT / "docs/internals/tour.md").read_text()
    module, *excerpts = re.findall(r"```mlir\n(.*?)```", tour, re.DOTALL)
    command = [tool("neb-opt")]
    for flags, excerpt in zip(re.findall(r"^## `(.*)`", tour, re.MULTILINE), excerpts, strict=True):
        command += flags.split()
        printed = iter(subprocess.check_output(command, input=module, text=True).splitlines())
        for line in excerpt.splitlines():
            pattern = re.sub(r"%\w+", r"%[\\w#:]+", re.escape(line.strip()))
            pattern = pattern.replace(re.escape("..."), ".*")
            assert any(re.match(pattern, each.strip()) for each in printed), f"{flags}: {line}"
