"""A stand-in for the Hugging Face hub, on loopback. It has the model org/model."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

FIRST, SECOND = "1" * 40, "2" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.commits = {}  # each one's files, by name
        self.main = self.next_main = FIRST  # The branch moves as soon as somebody has looked.
        self.failure = None  # the answer to every request
        self.token = None  # If set, the weights are gated.
        self.has_ranges = True
        self.budget = None  # Once so many bytes of weights are sent, it cuts off and then fails.
        self.sent = 0  # bytes of weights
        self.requests = []

    def publish(self, folder, commit=FIRST):
        self.commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}

    def environment(self, folder):
        """For a process that knows no other hub, and keeps its downloads in `folder`."""
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("HF_", "HUGGING")) and not key.lower().endswith("_proxy")
        }
        return inherited | {"HF_ENDPOINT": f"http://{self.address}", "HF_HOME": str(folder)}

    def handle_error(self, request, client_address):
        """Clients hang up when they have enough."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, parts = self.server, urlsplit(self.path).path.split("/")[1:]
        server.requests.append(self.path)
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
        if route == "resolve":
            return self.resolve(commit, parts[-1])
        if route == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": tag(name, content)}
                for name, content in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        server.main = server.next_main
        about = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.answer(200, json.dumps(about).encode())

    do_HEAD = do_CONNECT = do_GET

    def resolve(self, commit, name):
        server, headers = self.server, {"X-Repo-Commit": commit}
        if (content := server.commits[commit].get(name)) is None:
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = tag(name, content)
        if not name.endswith(".safetensors") or self.command == "HEAD":
            return self.answer(200, content, headers)
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        status = 200
        if server.has_ranges and (wanted := self.headers["Range"]):
            first, last = wanted.removeprefix("bytes=").split("-")
            status, content = 206, content[int(first) : int(last or len(content)) + 1]
        headers["Content-Length"] = len(content)
        if server.budget is not None and server.sent + len(content) > server.budget:
            content, server.failure = content[: server.budget - server.sent], (404, b"")
        server.sent += len(content)
        return self.answer(status, content, headers)

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def tag(name, content):
    return hashlib.new("sha256" if name.endswith(".safetensors") else "sha1", content).hexdigest()


@contextmanager
def serving():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
