"""An export writes the model that trained or none, and replaces only what Nebula wrote."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors.numpy import load_file, save_file

import bare_clouds
import mlp
from harness import TIMEOUT_SECONDS, nebula, read_lines, tool, wait_until
from nebula import export, tools
from nebula import job as jobs
from nebula.errors import InputError, NebulaError
from nebula.export import folders
from nebula.export.record import Record

LORA = ["model.lora.rank=2", "train.checkpoint_every=5"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = bare_clouds.Job(tmp_path_factory.mktemp("safety"), ("home",), LORA, layers=1)
    with bare_clouds.Run(job, job.folder) as clouds:
        clouds.finish()
    return job.folder


@pytest.fixture
def run(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "copy")
    job, out = jobs.load(folder / "job.toml", LORA), folder / "out"

    def write(**options):
        return export.write(job, [folder / "home"], out, **options)

    last = folder / "home/checkpoints/step-10"
    return SimpleNamespace(folder=folder, job=job, out=out, write=write, last=last)


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def shuffle_weights(file):
    model, random = onnx.load(file), np.random.default_rng(1)
    for tensor in model.graph.initializer:
        shuffled = random.permutation(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(shuffled, tensor.name))
    onnx.save(model, file)


def test_a_source_that_changes_during_training(mlp_job, tmp_path):
    source, out = tmp_path / "model.onnx", tmp_path / "out"
    original = source.read_bytes()
    arguments = ["train", mlp_job, "--out", out, "--set=model.lora.rank=2", "--set=link.0.rtt=20ms"]
    with subprocess.Popen([tool("nebula"), *arguments], stderr=subprocess.PIPE, text=True) as train:
        wait_until(lambda: train.poll() is not None or read_lines(out / "metrics.jsonl"))
        train.send_signal(signal.SIGSTOP)
        shuffle_weights(source)
        train.send_signal(signal.SIGCONT)
        assert "from other weights" in train.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert train.returncode == 2
    assert not (out / "model").exists()

    source.write_bytes(original)
    nebula(*arguments)
    reported = json.loads((out / "summary.json").read_text())["eval"]["loss"]
    scored = mlp.score(out / "model/model.onnx", tmp_path / "eval.safetensors")
    assert scored["loss"] == pytest.approx(reported, 1e-5)


def test_another_graph_with_the_same_weights(run):
    model = onnx.load(run.folder / "model.onnx")
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Relu"
    onnx.save(model, run.folder / "model.onnx")
    with pytest.raises(InputError, match="has changed since the run began"):
        run.write()


@pytest.mark.parametrize("name", ["model.onnx", "home/checkpoints/step-10/weights.safetensors"])
def test_a_file_that_changes_just_after_its_check(run, monkeypatch, name):
    run.write(step=5)
    before, call = contents(run.out), tools.run

    def call_and_change(*arguments):
        printed = call(*arguments)
        if str(arguments[-1]).startswith("--check"):
            content = bytearray((run.folder / name).read_bytes())
            content[len(content) // 8 * 4] ^= 1
            (run.folder / name).write_bytes(content)
        return printed

    monkeypatch.setattr(tools, "run", call_and_change)
    with pytest.raises(InputError, match="changed while the model was being written"):
        run.write()
    assert contents(run.out) == before


@pytest.mark.parametrize("name", ["weights.safetensors", "state.json"])
def test_a_damaged_checkpoint_is_neither_used_nor_passed_over(run, name):
    (run.last / name).write_bytes((run.last / name).read_bytes()[:-9])
    with pytest.raises(InputError, match="step-10"):
        run.write()
    assert run.write(step=5) == 5


@pytest.mark.parametrize("value", [np.nan, 1e30], ids=["nan", "a product that overflows"])
def test_weights_that_are_not_finite(run, value):
    file, state = (
        run.last / "weights.safetensors",
        json.loads((run.last / "state.json").read_text()),
    )
    save_file({name: np.full_like(old, value) for name, old in load_file(file).items()}, file)
    state["sha256"][file.name] = hashlib.sha256(file.read_bytes()).hexdigest()
    (run.last / "state.json").write_text(json.dumps(state))
    with pytest.raises(NebulaError, match="not finite"):
        run.write()
    assert not run.out.exists()


def keep_own_files(folder):
    (folder / ".git").mkdir(parents=True)
    (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (folder / "README.md").write_text("My model\n")
    return contents(folder)


def test_the_users_files_stay(run):
    own = keep_own_files(run.out / "model")
    beside = keep_own_files(run.out / ".export")
    for step in (5, 10):
        run.write(step=step)
        assert contents(run.out / "model").items() > own.items()
        assert export.is_written(run.out, Record.load(run.out / "model").plan_hash, step)
    assert contents(run.out / ".export") == beside


def test_a_model_that_nebula_did_not_write_stays(run):
    (run.out / "model").mkdir(parents=True)
    (run.out / "model/model.safetensors").write_text("mine")
    with pytest.raises(InputError, match="holds another model"):
        run.write(owns_folder=True)
    assert contents(run.out) == {"model/model.safetensors": b"mine"}


class Ended(BaseException):
    pass


def test_a_folder_that_is_half_replaced_never_loads(tmp_path, monkeypatch):
    def replace_by(step, out):
        with folders.staging(out) as staged:
            (staged / "model/generator").mkdir(parents=True)
            for name in (
                "config.json",
                "model.safetensors",
                f"only-{step}",
                "generator/config.json",
            ):
                (staged / "model" / name).write_text(str(step))
            replacement = folders.Replacement(staged / "model", out / "model", Record("plan", step))
            replacement.check({"plan"})
            replacement.withdraw()
            replacement.install()
        return contents(out / "model")

    def ending_at(point, calls, function):
        def call(*arguments, **options):
            if next(calls) == point:
                raise Ended
            return function(*arguments, **options)

        return call

    keep_own_files(tmp_path / "calm/model")
    whole = [replace_by(step, tmp_path / "calm") for step in (1, 2)]
    for point in count():
        out, calls = tmp_path / str(point), count()
        keep_own_files(out / "model")
        replace_by(1, out)
        with monkeypatch.context() as patch, suppress(Ended):
            for name in ("rename", "replace", "unlink"):
                patch.setattr(os, name, ending_at(point, calls, getattr(os, name)))
            replace_by(2, out)
        left = contents(out / "model")
        if "model.safetensors" in left:
            assert any(all(left.get(n) == it[n] for n in it if n != "nebula.json") for it in whole)
        assert replace_by(2, out) == whole[1]
        if next(calls) <= point:
            break
    assert point > 10


def test_a_run_under_a_new_plan_replaces_its_own_model(run):
    run.write()
    changes = [f"--set={setting}" for setting in (*LORA, "train.micro_batches=1", "train.steps=12")]
    earlier = ["--from", run.folder / "home", "--out", run.folder / "next"]
    nebula("compile", run.folder / "job.toml", *changes, *earlier)
    command = [tool("neb-run"), run.folder / "next/home", "--out", run.folder / "later"]
    subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)
    before = Record.load(run.out / "model")
    assert export.write(run.job, [run.folder / "later"], run.out) == 12
    assert Record.load(run.out / "model").plan_hash != before.plan_hash
