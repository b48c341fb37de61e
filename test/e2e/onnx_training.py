"""Trains a small PyTorch module as an ONNX job and in PyTorch itself, and compares the two."""

import json
import socket
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from harness import TIMEOUT_SECONDS, checkpoint, read_lines, tool, topology, write_job

VOCABULARY = 11
TRAIN = {
    "steps": 4,
    "batch_size": 8,
    "micro_batches": 3,
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "lr_schedule": "constant",
    "clip_norm": 0,
    "shuffle": False,
    "dropout": False,
    "peer_timeout": "1min",
}
THERE_AND_BACK = {"clouds": ["home", "rented", "home"], "cuts": ["middle", "last"]}


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def points(count):
    return {"x": torch.randn(count, 5), "labels": torch.randint(3, [count])}


def sentences(lengths, width=None):
    real = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(VOCABULARY, real.shape)
    return {"ids": ids, "labels": torch.randint_like(ids, VOCABULARY).where(real, -100)}


class Run:
    """One job, for neb-compile and neb-run on one side and for PyTorch on the other."""

    def __init__(self, folder, model, rows, *, loss="cross_entropy", evaluation=None, **tables):
        self.folder, self.model, self.rows, self.loss = folder, model, rows, loss
        self.evaluation = evaluation or rows
        self.inputs = list(rows)[: 2 if loss == "output:y" else 1]
        self.train = TRAIN | tables.pop("train", {})
        tables = topology(2) | {"partition": THERE_AND_BACK} | tables
        self.clouds = [cloud["name"] for cloud in tables["cloud"]]
        self.links = [link["between"] for link in tables["link"]]
        # The cloud that knows the loss.
        self.last = tables["partition"].get("clouds", ["home"])[-1]
        self._export()
        save_file(rows, folder / "train.safetensors")
        save_file(self.evaluation, folder / "eval.safetensors")
        self.job = write_job(
            folder / "job.toml",
            model={"source": "model.onnx", "loss": loss, "freeze": tables.pop("freeze", [])},
            data={"train": "train.safetensors", "eval": "eval.safetensors"},
            train=self.train,
            **tables,
        )

    def _export(self):
        is_text = "ids" in self.rows
        axes = {0: "batch", 1: "sequence"} if is_text else {0: "batch"}
        torch.onnx.export(
            self.model,
            tuple(self.rows[name] for name in self.inputs),
            self.folder / "model.onnx",
            input_names=self.inputs,
            output_names=["y"],
            dynamic_axes=dict.fromkeys(self.inputs, axes),
            do_constant_folding=False,
            dynamo=False,
        )

    def compile(self, *arguments):
        command = [tool("neb-compile"), self.job, "--out", self.folder / "bundles", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    def start(self, *compile_arguments):
        """Runs each cloud to its end, dialling those before it. Returns statuses and logs."""
        compiled = self.compile(*compile_arguments)
        assert compiled.returncode == 0, compiled.stderr
        with ExitStack() as stack:
            processes, ports = [], {}
            for name in self.clouds:
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                ports[name] = listener.getsockname()[1]
                command = [tool("neb-run"), self.folder / "bundles" / name]
                command += [f"--peer={a}=127.0.0.1:{ports[a]}" for a, b in self.links if b == name]
                command += [
                    f"--out={self.folder}/clouds/{name}",
                    f"--listen-fd={listener.fileno()}",
                ]
                process = subprocess.Popen(
                    command, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True
                )
                stack.callback(process.kill)
                processes.append(process)
            logs = [process.communicate(timeout=TIMEOUT_SECONDS)[1] for process in processes]
            return [process.returncode for process in processes], "".join(logs)

    def loss_of(self, rows):
        output = self.model(*(rows[name] for name in self.inputs))
        if self.loss == "output:y":
            return output.mean()
        return (functional.mse_loss if self.loss == "mse" else cross_entropy)(
            output, rows["labels"]
        )

    def train_in_pytorch(self):
        train = self.train
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        options = {key: train[key] for key in ("momentum", "betas", "eps") if key in train}
        kind = torch.optim.SGD if train["optimizer"] == "sgd" else torch.optim.AdamW
        optimizer = kind(
            weights, train["learning_rate"], weight_decay=train.get("weight_decay", 0), **options
        )
        name = train["lr_schedule"].replace("constant", "constant_with_warmup")
        schedule = transformers.get_scheduler(
            name, optimizer, train.get("warmup_steps", 0), train["steps"]
        )
        batches = torch.arange(len(self.rows["labels"])).split(train["batch_size"])
        for step in range(train["steps"]):
            batch = batches[step % len(batches)]
            loss = self.loss_of({name: tensor[batch] for name, tensor in self.rows.items()})
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(weights, train["clip_norm"] or torch.inf)
            yield loss.item(), norm.item(), schedule.get_last_lr()[0]
            optimizer.step()
            schedule.step()

    def assert_matches_pytorch(self, tolerance=1e-4):
        """Compares each step, what training added to each weight, and the evaluation."""
        statuses, log = self.start()
        assert set(statuses) == {0}, log
        trained = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        starts = {name: weight.detach().numpy().copy() for name, weight in trained.items()}
        expected = list(self.train_in_pytorch())

        steps = read_lines(self.folder / f"clouds/{self.last}/metrics.jsonl")
        actual = [
            [step[key] for key in ("loss", "gradient_norm", "learning_rate")] for step in steps
        ]
        np.testing.assert_allclose(actual, expected, rtol=tolerance)
        weights = checkpoint(self.folder, self.train["steps"], "weights")
        assert weights.keys() == trained.keys()
        for name, weight in trained.items():
            error = np.linalg.norm(weights[name] - weight.detach().numpy())
            assert error <= tolerance * np.linalg.norm(weights[name] - starts[name]), name
        summary = json.loads((self.folder / f"clouds/{self.last}/summary.json").read_text())
        loss = self.loss_of(self.evaluation).item()
        assert summary["eval"]["loss"] == pytest.approx(loss, rel=tolerance)
        return steps
