"""Small jobs compiled with `neb-compile` and run as `neb-run` processes, without `nebula`."""

import itertools
import json
import socket
import ssl
import subprocess
import time

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from harness import TIMEOUT_SECONDS, tool

VOCABULARY, LENGTH, WIDTH, CLASSES = 1000, 8, 64, 3


def write_model(path, layers):
    """An embedding, then `layers` dense layers and a head."""
    random = np.random.default_rng(0)
    weights = {"embedding": random.normal(size=(VOCABULARY, WIDTH // LENGTH))}
    nodes = [
        helper.make_node("Gather", ["embedding", "ids"], ["embedded"]),
        helper.make_node("Flatten", ["embedded"], ["x0"]),
    ]
    for i in range(layers):
        weights[f"w{i}"] = random.normal(scale=WIDTH**-0.5, size=(WIDTH, WIDTH))
        nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"y{i}"]))
        nodes.append(helper.make_node("Tanh", [f"y{i}"], [f"x{i + 1}"]))
    weights["head"] = random.normal(scale=WIDTH**-0.5, size=(WIDTH, CLASSES))
    nodes.append(helper.make_node("MatMul", [f"x{layers}", "head"], ["logits"]))
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", LENGTH])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", CLASSES])],
        [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)


def tls_context(protocol, key, folder):
    """Presents `key`, if there is one, and trusts anybody."""
    context = ssl.SSLContext(protocol)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if key:
        certificate = folder / "certificate.pem"
        request = ["openssl", "req", "-x509", "-subj", "/CN=test", "-key", key, "-out", certificate]
        subprocess.run(request, check=True)
        context.load_cert_chain(certificate, key)
    return context


class Job:
    """A compiled job whose clouds form a ring. The first owns the data."""

    def __init__(self, folder, clouds=("home", "rented"), settings=(), layers=4):
        self.folder, self.clouds = folder, clouds
        self.links = list(itertools.pairwise(clouds))
        if len(clouds) > 2:
            self.links.append((clouds[-1], clouds[0]))
        folder.mkdir(exist_ok=True)
        write_model(folder / "model.onnx", layers)
        self.ids = np.random.default_rng(1).integers(VOCABULARY, size=(500, LENGTH))
        self.labels = self.ids[:, 0] % CLASSES
        save_file({"ids": self.ids, "labels": self.labels}, folder / "rows.safetensors")

        text = """
            model = { source = "model.onnx", loss = "cross_entropy" }
            data.train = "rows.safetensors"
            data.eval = "rows.safetensors"
            train = { steps = 10, batch_size = 16, micro_batches = 2, learning_rate = 1e-3 }
        """
        text += f"data.trust = {json.dumps(clouds)}\n"
        for cloud in clouds:
            text += f'[[cloud]]\nname = "{cloud}"\nthreads = 1\n'
        for link in self.links:
            text += f'[[link]]\nbetween = {json.dumps(link)}\nforward = "none"\nbackward = "none"\n'
        (folder / "job.toml").write_text(text)
        command = [tool("neb-compile"), folder / "job.toml", "--out", folder / "bundles"]
        subprocess.run([*command, *(f"--set={setting}" for setting in settings)], check=True)


class Run:
    """The processes and run folders of one run of a job. Leaving it ends what is still running."""

    def __init__(self, job, folder, *flags):
        self.job, self.folder, self.flags = job, folder, flags
        self.processes = {}
        self.ports = {cloud: socket.create_server(("127.0.0.1", 0)) for cloud in job.clouds}
        folder.mkdir(exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for cloud in self.processes:
            self.kill(cloud)
        for port in self.ports.values():
            port.close()

    def port_of(self, cloud):
        return self.ports[cloud].getsockname()[1]

    def command(self, cloud, neb_run):
        dialled = [second for first, second in self.job.links if first == cloud]
        return [
            *neb_run,
            f"--listen-fd={self.ports[cloud].fileno()}",
            *(f"--peer={peer}=127.0.0.1:{self.port_of(peer)}" for peer in dialled),
        ]

    def start(self, *clouds):
        for cloud in clouds or self.job.clouds:
            bundle = self.job.folder / "bundles" / cloud
            neb_run = [tool("neb-run"), bundle, "--out", self.folder / cloud, *self.flags]
            with (self.folder / f"{cloud}.log").open("a") as log:
                self.processes[cloud] = subprocess.Popen(
                    self.command(cloud, neb_run), stderr=log, pass_fds=[self.ports[cloud].fileno()]
                )

    def kill(self, cloud):
        self.processes[cloud].kill()
        self.processes[cloud].wait()

    def expect_exit(self, status, *clouds):
        for cloud in clouds or self.job.clouds:
            assert self.processes[cloud].wait(TIMEOUT_SECONDS) == status, self.log(cloud)

    def finish(self):
        self.start()
        self.expect_exit(0)
        return self

    def log(self, cloud):
        return (self.folder / f"{cloud}.log").read_text()

    def lines(self, cloud):
        path = self.folder / cloud / "metrics.jsonl"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def metrics(self, field, cloud="home"):
        return [json.loads(line)[field] for line in self.lines(cloud)]

    def reach(self, step, poll_seconds=0.02):
        """Fails only if the steps stop coming."""
        count, since = 0, time.monotonic()
        while (now := len(self.lines("home"))) < step:
            if now != count:
                count, since = now, time.monotonic()
            assert time.monotonic() < since + TIMEOUT_SECONDS, self.log("home")
            assert self.processes["home"].poll() in (None, 0), self.log("home")
            time.sleep(poll_seconds)

    def final_state(self, step):
        return {
            (cloud, name): (self.folder / cloud / f"checkpoints/step-{step}" / name).read_bytes()
            for cloud in self.job.clouds
            for name in ("weights.safetensors", "optimizer.safetensors")
        }
