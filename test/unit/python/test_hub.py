"""Models from a stand-in for the Hugging Face hub, whose branch moves and whose network fails."""

import json
import shutil
import socket
import subprocess
import sys

import pytest

from families import BERT, GPT2
from harness import losses, nebula, write_job
from mock_hub import FIRST, SECOND, serving

# The client reads its settings when it is imported, so each case needs a process.
SCRIPT = f"""
import json, pathlib, sys
sys.path = {sys.path}
from nebula.errors import InputError
from nebula.job import Data, Job, Model, Train
from nebula.models import hub
name, revision, pins = json.loads(sys.argv[1])
job = Job(pathlib.Path("job.toml"), Model(name, revision=revision), Data(), Train())
hub.pin(pins)
try:
    folder = hub.description_folder(job)
    hub.fetch_weights(job)
    files = sorted(file.read_text() for file in folder.iterdir())
    print(json.dumps({{"commits": hub.commits(job), "files": files}}))
except InputError as failure:
    print(json.dumps(str(failure)))
"""


@pytest.fixture
def hub():
    with serving() as server:
        server.next_main, names = SECOND, ("config.json", "model.safetensors")
        server.commits = {
            commit: dict.fromkeys(names, commit.encode()) for commit in (FIRST, SECOND)
        }
        yield server


@pytest.fixture
def environment(hub, tmp_path):
    return hub.environment(tmp_path / "hf")


@pytest.fixture
def fetch(environment):
    def run(name="org/model", revision=None, pins=None, **variables):
        command = [sys.executable, "-c", SCRIPT, json.dumps([name, revision, pins or {}])]
        return json.loads(subprocess.check_output(command, env=environment | variables))

    return run


@pytest.mark.soak
def test_a_run_resumes_and_exports_with_the_commit_that_it_began_with(hub, environment, tmp_path):
    for commit, family in ((FIRST, BERT), (SECOND, GPT2)):
        family.build().save_pretrained(tmp_path / commit)
        hub.publish(tmp_path / commit, commit)
    BERT.save(tmp_path)
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "org/model", "task": BERT.task, "lora": {"rank": 2}},
        data={"train": "rows.safetensors", "buckets": 1},
        train={"steps": 4, "lr_schedule": "constant"},
    )
    out = tmp_path / "out"
    nebula("train", job, "--out", out, "--set=train.steps=2", env=environment)
    shutil.rmtree(environment["HF_HOME"])
    nebula("train", job, "--out", out, env=environment)
    assert len(losses(out)) == 4
    nebula("export", job, out, "--out", tmp_path / "exported", env=environment)
    adapter = json.loads((tmp_path / "exported/adapter/adapter_config.json").read_text())
    assert (hub.main, adapter["revision"]) == (SECOND, FIRST)


def test_all_files_come_from_one_commit_which_a_later_process_can_pin(fetch, hub, tmp_path):
    first = fetch()
    assert first == {"commits": {"org/model@main": FIRST}, "files": [FIRST, FIRST]}
    assert fetch()["files"] == [SECOND, SECOND]
    assert fetch(pins=first["commits"], HF_HOME=str(tmp_path / "elsewhere")) == first
    assert fetch(pins=first["commits"], HF_HUB_OFFLINE="1") == first
    assert fetch(revision=SECOND, pins=first["commits"])["files"] == [SECOND, SECOND]

    del hub.commits[FIRST]
    lost = fetch(pins=first["commits"], HF_HOME=str(tmp_path / "third"))
    assert f"began with commit {FIRST}" in lost


def test_only_the_shards_that_the_index_names_are_downloaded(fetch, hub):
    index = json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}})
    wanted = {"config.json": "{}", "part-1.safetensors": "1", "part-2.safetensors": "2"}
    wanted["model.safetensors.index.json"] = index
    files = wanted | {"model.fp16.safetensors": "variant", "pytorch_model.bin": "pickle"}
    hub.commits[FIRST] = {name: text.encode() for name, text in files.items()}
    assert fetch()["files"] == sorted(wanted.values())


@pytest.mark.parametrize(
    ("arguments", "failure", "cause"),
    [
        ({"name": "org/other"}, None, "has no such model"),
        ({"name": "some/lost/folder"}, None, "no name of a hub model"),
        ({"revision": "v9"}, None, 'has no revision "v9"'),
        ({"HF_HUB_OFFLINE": "1"}, None, "HF_HUB_OFFLINE forbids"),
        ({}, (403, b"", {"X-Error-Code": "GatedRepo"}), "is gated"),
        ({}, (503, b""), "answered 503 Service Unavailable"),
        ({}, (200, b"<html>Please log in</html>"), "did not answer as a hub does"),
    ],
)
def test_a_failure_names_its_cause(arguments, failure, cause, fetch, hub):
    hub.failure = failure
    assert cause in fetch(**arguments)


def test_a_proxy_is_named_and_its_password_is_not(fetch, hub):
    hub.failure = (407, b"")
    proxy = f"http://anna:secret@{hub.address}"
    message = fetch(HF_ENDPOINT=f"https://{hub.address}", HTTPS_PROXY=proxy)
    assert "through the proxy in HTTPS_PROXY (407 Proxy Authentication Required)" in message
    assert "secret" not in message
    unknown = fetch(ALL_PROXY=proxy.replace("http", "gopher"))
    assert "through the proxy in ALL_PROXY" in unknown
    assert "secret" not in unknown


def test_a_hub_that_is_down_is_not_blamed_on_the_name(fetch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        message = fetch(HF_ENDPOINT=f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert "Connection refused" in message
    assert "check the network" in message
