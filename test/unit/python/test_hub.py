"""Models from a stand-in for the Hugging Face hub, whose branch moves and whose network fails."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from families import BERT, GPT2
from harness import losses, nebula, write_job

FIRST, SECOND = "1" * 40, "2" * 40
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


class Hub(BaseHTTPRequestHandler):
    """Has org/model."""

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path).path.split("/")[1:]
        if server.failure:
            return self.answer(*server.failure)
        is_api = parts[0] == "api"
        name, (route, revision) = (
            parts[2 * is_api :][:2],
            [*parts[2 * is_api + 2 :], "", "main"][:2],
        )
        commit = server.main if revision in ("main", "") else revision
        if name != ["org", "model"]:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if commit not in server.commits:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = server.commits[commit]
        blobs = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": blobs[parts[-1]]}
            return self.answer(200, files[parts[-1]], headers)
        if route == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": blob}
                for name, blob in blobs.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        server.main = SECOND  # It moves as soon as somebody has looked.
        about = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.answer(200, json.dumps(about).encode())

    do_HEAD = do_CONNECT = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.failure = FIRST, None
        names = ("config.json", "model.safetensors")
        server.commits = {
            commit: dict.fromkeys(names, commit.encode()) for commit in (FIRST, SECOND)
        }
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def environment(hub, tmp_path):
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("HF_", "HUGGING")) and not key.lower().endswith("_proxy")
    }
    return inherited | {"HF_ENDPOINT": f"http://{hub.address}", "HF_HOME": str(tmp_path / "hf")}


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
        hub.commits[commit] = {
            file.name: file.read_bytes() for file in (tmp_path / commit).iterdir()
        }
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
