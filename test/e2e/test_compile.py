"""What neb-compile writes, and what it does to a folder that it has written before."""

import json
import platform
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from harness import settings, tool


def neb_compile(job, *arguments, status=0, **values):
    overrides = settings({key.replace("__", "."): value for key, value in values.items()})
    command = [tool("neb-compile"), job, *map(str, arguments), *overrides]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def plan(out):
    return json.loads((out / "plan.json").read_text())


def snapshot(out):
    files = (file for file in out.rglob("*") if file.is_file())
    return {str(file.relative_to(out)): (file.stat().st_ino, file.read_bytes()) for file in files}


def changed(out, before):
    now = snapshot(out)
    return {name for name in now | before if now.get(name) != before.get(name)}


@pytest.fixture
def out(mlp_job, tmp_path):
    neb_compile(mlp_job, "--out", tmp_path / "out")
    return tmp_path / "out"


def test_a_bundle_holds_nothing_of_another_cloud(out, tmp_path):
    weights = {name: load_file(out / name / "weights.safetensors") for name in ("home", "rented")}
    original = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sorted([*weights["home"], *weights["rented"]]) == sorted(w.name for w in original)
    for weight in original:
        stored = (weights["home"] | weights["rented"])[weight.name]
        np.testing.assert_array_equal(stored, onnx.numpy_helper.to_array(weight))

    for cloud, other in (("home", "rented"), ("rented", "home")):
        assert weights[other]
        for file, (_, content) in snapshot(out / cloud).items():
            assert not any(name.encode() in content for name in weights[other]), file
        subprocess.run(
            [tool("neb-opt"), out / cloud / "stages.mlir", "-o", "/dev/null"], check=True
        )
        assert (out / cloud / "key.pem").stat().st_mode & 0o077 == 0
    assert (out / "home/data/train.safetensors").exists()
    assert not (out / "rented/data").exists()
    assert sorted(file.name for file in out.iterdir()) == ["home", "plan.json", "rented"]


def test_only_what_changed_is_written_again(mlp_job, tmp_path):
    out = tmp_path / "out"
    neb_compile(mlp_job, "--out", out, cloud__home__address="127.0.0.1:7399")
    before = snapshot(out)
    neb_compile(mlp_job, "--out", out, cloud__home__address="127.0.0.1:7399")
    assert changed(out, before) == set()

    old = plan(out)
    neb_compile(mlp_job, "--out", out, train__steps=7, cloud__home__address="127.0.0.1:7400")
    assert changed(out, before) == {"plan.json", "home/bundle.pb", "rented/bundle.pb"}
    assert plan(out) == old | {"steps": 7}


def test_a_damaged_bundle_is_mended_and_other_files_stay(mlp_job, out):
    (out / "rented/notes.txt").write_text("mine")
    before = snapshot(out)
    (out / "rented/weights.safetensors").write_bytes(b"damaged")
    neb_compile(mlp_job, "--out", out)
    assert {name: content for name, (_, content) in snapshot(out).items()} == {
        name: content for name, (_, content) in before.items()
    }


def test_another_jobs_folder_is_never_overwritten(mlp_job, out, tmp_path):
    before = snapshot(out)
    result = neb_compile(mlp_job, "--out", out, train__batch_size=8, status=2)
    assert "its train.batch_size is 16, not 8" in result.stderr

    rows = load_file(tmp_path / "train.safetensors")
    save_file(rows | {"x": rows["x"] + 1}, tmp_path / "train.safetensors")
    assert "its model or data differ" in neb_compile(mlp_job, "--out", out, status=2).stderr
    assert changed(out, before) == set()


def test_a_strangers_folder_is_never_overwritten(mlp_job, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/weights.safetensors").write_text("mine")
    assert "not a bundle" in neb_compile(mlp_job, "--out", tmp_path, status=2).stderr
    assert (tmp_path / "home/weights.safetensors").read_text() == "mine"


def test_a_failure_leaves_no_folder(mlp_job, tmp_path):
    result = neb_compile(mlp_job, "--out", tmp_path / "out", model__freeze="layr0", status=2)
    assert result.stderr.endswith('selects no weight; did you mean "layer0"?\n')
    assert not (tmp_path / "out").exists()


def test_one_cloud_at_a_time_from_the_manifest_gives_the_same_plan(mlp_job, out, tmp_path):
    data, apart = tmp_path / "data", tmp_path / "apart"
    data.mkdir()
    shutil.copy(out / "home/data/manifest.json", data)
    (tmp_path / "train.safetensors").unlink()
    neb_compile(mlp_job, "--data", data, "--out", apart, "--cloud", "rented", train__steps=3)
    assert not (apart / "home").exists()
    assert plan(apart)["plan_hash"] == plan(out)["plan_hash"]

    issued = (apart / ".keys/home.pem").read_bytes()
    neb_compile(mlp_job, "--data", data, "--out", apart, "--cloud", "home")
    assert (apart / "home/key.pem").read_bytes() == issued
    assert not (apart / "home/data").exists()


def test_a_mirror_reaches_every_bundle_and_keeps_the_plans_hash(mlp_job, out):
    before, old = snapshot(out), plan(out)
    neb_compile(mlp_job, "--out", out, cloud__rented__mirror_to="home")
    for cloud in ("home", "rented"):
        assert (out / cloud / "bundle.pb").read_bytes() != before[f"{cloud}/bundle.pb"][1]
    assert plan(out)["plan_hash"] == old["plan_hash"]
    assert "home keeps a copy of its checkpoints" in plan(out)["summary"]
    neb_compile(mlp_job, "--out", out)
    assert (out / "home/bundle.pb").read_bytes() == before["home/bundle.pb"][1]


def test_git_takes_no_key_and_no_data(mlp_job, tmp_path):
    repository = tmp_path / "repository"
    neb_compile(mlp_job, "--out", repository, "--cloud", "home")
    assert len(list(repository.rglob("*.pem"))) == 2
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    listing = ["git", "-C", repository, "ls-files", "--others", "--exclude-standard"]
    files = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()
    assert "home/bundle.pb" in files
    assert [file for file in files if file.endswith(".pem") or "/data/" in file] == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")
def test_bundles_that_travel_need_no_avx512(mlp_job, out, tmp_path):
    def targets(folder):
        programs = folder.glob("*/program/*.pb")
        return {re.search(rb"x86-64-v\d", file.read_bytes())[0].decode() for file in programs}

    far = {"cloud__rented__address": "127.0.0.1:7400"}
    neb_compile(mlp_job, "--out", tmp_path / "far", **far)
    assert targets(tmp_path / "far") == {min(*targets(out), "x86-64-v3")}
    assert plan(tmp_path / "far")["plan_hash"] == plan(out)["plan_hash"]
    neb_compile(mlp_job, "--out", tmp_path / "far", cloud__home__target="native", **far)
    assert targets(tmp_path / "far") >= targets(out)


def test_keys_with_no_effect_are_said(mlp_job, out):
    said = neb_compile(mlp_job, "--out", out, train__warmup_steps=41).stderr
    assert "train.warmup_steps is 41 and the run has 40 steps" in said
    said = neb_compile(mlp_job, "--plan", train__precision="tf32").stderr
    assert "warning: --set train.precision=tf32: train.precision has no effect" in said


def test_the_plan_counts_what_crosses(mlp_job):
    pins = {"partition__clouds": "[home,rented,home]", "partition__cuts": "[layer1,layer3]"}
    slow = {"link__0__bandwidth": "1kbit/s", "train__micro_batches": 2, **pins}
    found = json.loads(neb_compile(mlp_job, "--plan", "--json", **slow).stdout)
    assert [segment["cloud"] for segment in found["route"]] == ["home", "rented", "home"]
    rented = found["clouds"][1]
    assert rented["trained"]["values"] == 2 * (16 * 16 + 16)
    assert not any(tensor["reveals"] for tensor in rented["receives"])

    # Each way: activations at one cut and gradients at the other, and a few sums.
    each_way = 2 * 16 * 16 * 4
    assert found["links"][0]["bytes_per_step"] == pytest.approx([each_way] * 2, abs=16)
    on_the_wire = 8 * each_way / 1000
    assert on_the_wire < found["predicted_seconds_per_step"] < 2 * on_the_wire
    assert "home -> rented (from layer1" in neb_compile(mlp_job, "--plan", **slow).stdout


def test_too_little_memory_says_by_how_much(mlp_job):
    limits = {"partition__cuts": "[layer1,layer3]", "cloud__rented__memory": "1kB"}
    result = neb_compile(mlp_job, "--plan", status=2, **limits)
    assert 'cloud "rented" needs about' in result.stderr
    assert "more than its memory" in result.stderr
