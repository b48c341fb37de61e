"""docs/reference/job.md lists every key of the job file, with the compiler's default."""

import json
import re
from pathlib import Path

import pytest

from harness import write_job
from nebula import tools
from nebula.declarations import DECLARATIONS

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "reference/job.md").read_text()


def documented(table):
    """Maps each key under the table's heading to the text of its default."""
    section = re.search(rf"^## `\[+{table}\]+`$(.*?)^## ", PAGE, re.MULTILINE | re.DOTALL)[1]
    rows = re.findall(r"^\| (`.*?`) \|(.*?)\|", section, re.MULTILINE)
    return {key: default.strip(" `") for keys, default in rows for key in re.findall(r"\w+", keys)}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    file = write_job(
        tmp_path_factory.mktemp("job") / "job.toml",
        model={"source": "model.onnx", "loss": "mse", "lora": {}},
        data={"train": "rows.safetensors"},
        cloud=[{"name": "a"}, {"name": "b"}],
        link=[{"between": ["a", "b"]}],
    )
    job = json.loads(tools.run("neb-compile", file, "--print-job"))
    del job["locations"], job["traits"]
    tables = {name: table[0] if isinstance(table, list) else table for name, table in job.items()}
    for name in ("model", "data"):
        declared = (key for task in DECLARATIONS.values() for key in getattr(task, name))
        tables[name] = dict.fromkeys(declared) | tables[name]
    return tables | {"model.lora": job["model"]["lora"]}


def test_every_key_is_listed_and_no_other(tables):
    for name, table in tables.items():
        assert documented(name).keys() == table.keys(), name


def test_defaults_are_the_compilers(tables):
    given = {"source", "loss", "lora", "train", "cloud", "name", "between", "peer_timeout", "trust"}
    for name, table in tables.items():
        for key, text in documented(name).items():
            if table[key] not in (None, []) and key not in given:
                assert table[key] == (text if isinstance(table[key], str) else json.loads(text)), (
                    key
                )


def test_the_example_is_a_job(tmp_path):
    file = tmp_path / "job.toml"
    file.write_text(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert json.loads(tools.run("neb-compile", file, "--print-job"))["link"][0]["rtt"] == 0.05


def test_the_keys_of_several_models_are_listed(tables, tmp_path):
    section = PAGE.partition("## Several models\n")[2]
    guide = (DOCS / "guides/several-models.md").read_text()
    file = tmp_path / "job.toml"
    file.write_text(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    model = json.loads(tools.run("neb-compile", file, "--print-job"))["model"][0]
    listed = re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)
    assert set(listed) == model.keys() - tables["model"].keys()
