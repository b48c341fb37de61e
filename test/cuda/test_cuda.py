"""Clouds with `device = "cuda"`: their PTX under ptxas, and their training on the test double."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import families
import gpu_workloads
import mlp
import pytorch_reference as pytorch
from harness import losses, nebula, settings, tool, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

BUILD = tool("neb-run").parents[1]
PTXAS = shutil.which("ptxas") or shutil.which("ptxas", path="/usr/local/cuda/bin")
STUB = Path("/usr/local/cuda/lib64/stubs/libcuda.so")
(T5,) = (family for family in families.SUPPORTED if family.model_type == "t5")
MODELS = [families.BERT, families.GPT2, families.LLAMA, T5]

needs_ptxas = pytest.mark.skipif(not PTXAS, reason="the CUDA toolkit is not installed")


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def on_gpu(*clouds, arch="sm_90"):
    values = {"device": "cuda", "arch": arch}
    return settings({f"cloud.{cloud}.{key}": values[key] for cloud in clouds for key in values})


def job_for(family, folder, clouds=2, **train):
    family.save(folder)
    job = write_job(
        folder / "job.toml",
        model={"source": "model", "task": family.task},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": 10, "micro_batches": 2} | train,
        **topology(clouds),
    )
    # With the export in the cache, no command need import PyTorch.
    assert Inputs(jobs.load(job)).model.graph.is_file()
    return job


def run(job, name, *options):
    nebula("train", job, "--out", job.parent / name, *options)
    return job.parent / name


def assemble(file, arch):
    """Returns the number of kernels, after ptxas has taken each without a warning."""
    command = [PTXAS, f"-arch={arch}", "--verbose", "--warning-as-error", file, "-o", os.devnull]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = len(re.findall(r"^\.visible \.entry", file.read_text(), re.MULTILINE))
    assert done.stderr.count("Compiling entry function") == kernels
    return kernels


@pytest.mark.parametrize("family", [MODELS[0], *map(soak, MODELS[1:])], ids=str)
def test_ten_steps_match_pytorch(family, double, tmp_path):
    out = run(job_for(family, tmp_path), "out", *on_gpu("home", "rented"))
    reference = pytorch.train(family.build(), family.rows(), 10)
    pytorch.assert_same_steps(out, reference)
    pytorch.assert_same_gradients(pytorch.first_gradients(out), reference.first_gradients)
    assert [counts["graph_launches"] > 5 * counts["graphs"] for counts in double()] == [True, True]
    if PTXAS and family is families.BERT:
        assert assemble(next(out.rglob("rented/**/kernels.ptx")), "sm_90") > 10


@needs_ptxas
@pytest.mark.soak
@pytest.mark.parametrize(("arch", "precision"), [("sm_80", "fp32"), ("sm_90", "bf16")])
@pytest.mark.parametrize("family", MODELS, ids=str)
def test_ptxas_accepts_every_kernel_of_a_model(family, arch, precision, tmp_path):
    job = job_for(family, tmp_path, dropout=True, precision=precision)
    link = settings({"link.0.forward": "int8", "link.0.backward": "fp16"})
    nebula("compile", job, *on_gpu("home", "rented", arch=arch), *link, "--out", tmp_path / "out")
    for cloud in ("home", "rented"):
        assert assemble(next((tmp_path / "out" / cloud).rglob("kernels.ptx")), arch) > 10


@needs_ptxas
@pytest.mark.soak
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_ptxas_accepts_every_conformance_kernel(arch, tmp_path):
    subprocess.run([BUILD / "test/bin/neb-write-self-test", tmp_path, f"cuda:{arch}"], check=True)
    assert sum(assemble(file, arch) for file in tmp_path.rglob("kernels.ptx")) > 100


@pytest.mark.soak
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("tf32", 5e-3), ("bf16", 3e-2)]
)
def test_dropout_and_mixed_precision_follow_the_cpu(precision, tolerance, double, tmp_path):
    job = job_for(families.BERT, tmp_path, clouds=1, dropout=True, steps=5)
    out = run(job, "gpu", *on_gpu("home"), f"--set=train.precision={precision}")
    np.testing.assert_allclose(losses(out), losses(run(job, "cpu")), rtol=tolerance)
    (counts,) = double()
    assert f"{precision}_products" in counts


@pytest.fixture
def small_job(tmp_path):
    """A job without PyTorch, whose cut is wide enough to compress."""
    onnx.save(mlp.build(), tmp_path / "model.onnx")
    rows = np.random.default_rng(0).normal(size=(64, mlp.FEATURES)).astype(np.float32)
    save_file(
        {"x": rows, "labels": rows[:, : mlp.CLASSES].argmax(1)}, tmp_path / "rows.safetensors"
    )
    return write_job(
        tmp_path / "job.toml",
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "rows.safetensors"},
        train={"steps": 8, "batch_size": 16, "micro_batches": 2, "lr_schedule": "constant"},
        # Left alone, the planner would cut elsewhere for a GPU, and so compress other values.
        partition={"clouds": ["home", "rented", "home"], "cuts": ["layer1", "layer3"]},
        **topology(2),
    )


@pytest.mark.soak
def test_only_compressed_bytes_leave_the_card_and_a_cpu_reads_them(small_job, double):
    coded = settings({"link.0.forward": "int8", "link.0.backward": "int8"})
    mixed, cpu = run(small_job, "mixed", *on_gpu("rented"), *coded), run(small_job, "cpu", *coded)
    np.testing.assert_allclose(losses(mixed), losses(cpu), rtol=1e-4)
    run(small_job, "plain", *on_gpu("rented"))
    saved = sum(
        file.stat().st_size for file in mixed.glob("clouds/rented/checkpoints/*/*.safetensors")
    )
    compressed, plain = (counts["downloaded_bytes"] - saved for counts in double())
    assert compressed < 0.3 * plain


@pytest.mark.soak
def test_a_run_repeats_and_its_checkpoint_moves_to_a_cpu(small_job, double, monkeypatch):
    monkeypatch.setenv("NEBULA_DOUBLE_CARDS", "2")
    whole = losses(run(small_job, "whole", *on_gpu("home", "rented")))
    assert sorted(counts["card"] for counts in double()) == [0, 1]
    run(small_job, "moved", *on_gpu("home", "rented"), "--set=train.steps=4")
    moved = losses(run(small_job, "moved"))
    assert moved[:4] == whole[:4]
    np.testing.assert_allclose(moved, whole, rtol=1e-4)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
@pytest.mark.soak
def test_replicas_reduce_by_nccl(small_job, double, monkeypatch):
    monkeypatch.setenv("NEBULA_DOUBLE_CARDS", "2")
    monkeypatch.setenv("TMPDIR", str(small_job.parent))
    out = run(small_job, "gpus", *on_gpu("rented"), "--set=cloud.rented.replicas=2")
    np.testing.assert_allclose(losses(out), losses(run(small_job, "cpu")), rtol=1e-4)
    assert sorted(counts["card"] for counts in double()) == [0, 1]
    assert all(counts["all_reduces"] >= 8 and counts["all_gathers"] >= 8 for counts in double())


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
@pytest.mark.parametrize("cards", [2, soak(1)])
def test_activations_go_from_card_to_card(cards, small_job, double, monkeypatch):
    monkeypatch.setenv("NEBULA_DOUBLE_CARDS", str(cards))
    monkeypatch.setenv("TMPDIR", str(small_job.parent))
    tables = tomllib.loads(small_job.read_text())
    del tables["partition"], tables["link"], tables["data"]["trust"]
    write_job(small_job, **tables | topology(1))
    out = run(small_job, "gpus", *on_gpu("home"), "--set=cloud.home.devices=2")
    np.testing.assert_allclose(losses(out), losses(run(small_job, "cpu")), rtol=1e-4)
    logs = "".join(log.read_text() for log in out.rglob("*.log"))
    assert ("pass through the host" in logs) == (cards == 1)
    assert [counts.get("broadcast_bytes", 0) > 1000 for counts in double()] == [cards == 2] * 2


def test_a_cards_memory_is_known_and_its_peak_is_reported(small_job, double):
    out = run(small_job, "out", *on_gpu("rented", arch="sm_89"))
    plan = json.loads((out / "bundles/plan.json").read_text())
    peaks = json.loads((out / "summary.json").read_text())["peak_memory_bytes"]
    (device,) = plan["clouds"][1]["devices"]
    assert peaks["rented"] == pytest.approx(device["compiled_memory_bytes"], rel=0.01)


@pytest.mark.soak
def test_a_job_too_large_for_the_usual_card_is_refused(tmp_path):
    config = gpu_workloads.with_layers(gpu_workloads.LLAMA_1B, 20)
    job = gpu_workloads.write_job(tmp_path, config, 1, 128)
    whole = [*on_gpu("home", arch="sm_89"), "--set=model.lora="]
    said = " ".join(nebula("plan", job, *whole, status=2).stderr.split())
    assert "more than the usual card of its arch has (state `memory`" in said
    nebula("plan", job, *whole, "--set=cloud.home.memory=48GB")


def test_libraries_are_found_beside_a_python_on_the_path(tmp_path):
    wheel = tmp_path / "env/lib/python3.12/site-packages/nvidia/cublas/lib"
    for folder in (wheel, tmp_path / "env/bin", tmp_path / "driver"):
        folder.mkdir(parents=True)
    (tmp_path / "driver/libcuda.so.1").symlink_to(BUILD / "test/cuda-double/libcuda.so.1")
    (wheel / "libcublas.so.12").symlink_to(BUILD / "test/cuda-double/libcuda.so.1")
    # A driver for CUDA 12 passes over the cuBLAS 13 of any toolkit here.
    base = {"LD_LIBRARY_PATH": str(tmp_path / "driver"), "NEBULA_DOUBLE_DRIVER": "12080"}
    command = [tool("neb-run"), "--describe-machine", "cuda"]
    bare = subprocess.run(command, env=base, capture_output=True, text=True)
    if "cannot load cuBLAS" not in bare.stderr:
        pytest.skip("this machine has cuBLAS 12")
    subprocess.run(command, env=base | {"PATH": str(tmp_path / "env/bin")}, check=True)


@pytest.mark.soak
def test_neb_run_needs_no_cuda_until_a_bundle_does(small_job):
    linked = subprocess.check_output(["ldd", tool("neb-run")], text=True)
    assert not re.search("lib(cuda|cublas|cudnn|nccl)", linked)
    if "libcuda.so.1" in subprocess.check_output(["/sbin/ldconfig", "-p"], text=True):
        pytest.skip("this machine has NVIDIA's driver")
    out = small_job.parent / "out"
    refusal = nebula("train", small_job, *on_gpu("rented"), "--out", out, status=1)
    assert "needs NVIDIA's driver, which this machine lacks" in " ".join(refusal.stderr.split())


@pytest.mark.skipif(not STUB.exists(), reason="the CUDA toolkit is not installed")
def test_the_toolkits_stub_has_every_function_but_is_no_driver(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(STUB)
    command = [tool("neb-run"), "--self-test", "--device=cuda"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "is the toolkit's stub and no driver" in done.stdout
