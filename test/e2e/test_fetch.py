"""With --fetch-weights, each cloud gets its own share of a model from the hub or from a folder."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import mock_hub
from bare_clouds import Run
from families import LLAMA
from harness import TIMEOUT_SECONDS, losses, nebula, settings, tool, topology, write_job

CLOUDS = ("home", "rented")
TOKEN = "hf_thisisthetokenofthetest"
PINNED = settings({"partition.clouds": "[home,rented,home]"})
TRACE_HOLLOW = """
import pathlib, sys
from nebula import inputs, job
from nebula.models import pytorch_loading
pytorch_loading.MOST_PARAMETERS_TO_FILL = 0
inputs.Inputs(job.load(pathlib.Path(sys.argv[1]))).model
"""


def write(folder, source, **model):
    return write_job(
        folder / "job.toml",
        model={"source": source, "task": "causal-lm", "lora": {"rank": 2}, **model},
        data={"train": "rows.safetensors", "buckets": 1},
        train={"steps": 2, "batch_size": 4, "micro_batches": 1, "learning_rate": 0.01},
        **topology(2),
    )


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """A gated model in shards. In whole/ it is compiled without them, and in parts/ with them."""
    folder = tmp_path_factory.mktemp("fetch")
    LLAMA.save(folder)
    LLAMA.build().bfloat16().save_pretrained(folder / "shards", max_shard_size="8KB")
    job = write(folder, "org/model", quantize="int4")
    with mock_hub.serving() as hub:
        hub.publish(folder / "shards")
        hub.token = TOKEN
        environment = hub.environment(folder / "hf") | {"HF_TOKEN": TOKEN}
        downloaded = {}
        # The model counts as large, and so is traced without its weights.
        search = {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.check_call([sys.executable, "-c", TRACE_HOLLOW, job], env=environment | search)
        for name, options in (("whole", 1), ("sent", 0), ("parts", 1)):
            fetching = ["--fetch-weights"] * options
            nebula("compile", job, "--out", folder / name / "bundles", *fetching, env=environment)
            downloaded[name] = len(list(folder.glob("hf/**/snapshots/*/*.safetensors")))
    return SimpleNamespace(folder=folder, downloaded=downloaded)


@pytest.fixture
def hub(compiled):
    with mock_hub.serving() as server:
        server.publish(compiled.folder / "shards")
        yield server


@pytest.fixture
def fetch(compiled, hub, tmp_path):
    """Fetches the weights of `rented`. Returns what `neb-run` said."""

    def run(*options, kind="parts", status=0, limit=None, **variables):
        def fill_disk():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        bundle = compiled.folder / kind / "bundles/rented"
        done = subprocess.run(
            [tool("neb-run"), bundle, "--fetch", f"--fetch-to={tmp_path}/fetched", *options],
            env=hub.environment(tmp_path / "hf") | variables,
            preexec_fn=fill_disk if limit else None,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert done.returncode == status, done.stderr
        return done.stderr

    return run


def planned(compiled, kind, cloud=1):
    plan = json.loads((compiled.folder / kind / "bundles/plan.json").read_text())
    return plan["clouds"][cloud]["weights"]


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_compiling_reads_no_shard_and_the_plan_is_the_same(compiled):
    assert compiled.downloaded["whole"] == 0
    plans = [compiled.folder / kind / "bundles/plan.json" for kind in ("whole", "sent", "parts")]
    assert len({json.loads(plan.read_text())["plan_hash"] for plan in plans}) == 1
    assert planned(compiled, "parts")["sent_bytes"] < planned(compiled, "sent")["sent_bytes"] / 2
    assert planned(compiled, "sent")["downloaded_bytes"] == 0


def test_fetched_weights_train_to_the_same_bits(compiled, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://{hub.address}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    states = []
    for kind, flags in (
        ("sent", []),
        ("whole", []),
        ("parts", [f"--weights={compiled.folder}/shards"]),
    ):
        job = SimpleNamespace(folder=compiled.folder / kind, clouds=CLOUDS, links=[CLOUDS])
        with Run(job, tmp_path / kind, f"--fetch-to={tmp_path}/{kind}-weights", *flags) as run:
            states.append(run.finish().final_state(2))
    assert states[0] == states[1] == states[2]


@pytest.mark.parametrize("kind", ["parts", "whole"])
def test_a_cloud_downloads_and_stores_what_the_plan_says_once(kind, compiled, fetch, hub, tmp_path):
    for _ in range(2):
        fetch(kind=kind)
        plan = planned(compiled, kind)
        assert hub.sent == plan["downloaded_bytes"] < 0.8 * bytes_in(compiled.folder / "shards")
        assert bytes_in(tmp_path / "fetched") == plan["stored_bytes"] - plan["sent_bytes"]


@pytest.mark.parametrize("kind", ["parts", "whole"])
def test_a_second_try_keeps_every_byte_that_arrived(kind, compiled, fetch, hub):
    wanted = planned(compiled, kind)["downloaded_bytes"]
    hub.budget = wanted // 2 + 1
    assert "broke off" in fetch(kind=kind, status=2)
    hub.budget = hub.failure = None
    fetch(kind=kind)
    assert hub.sent == wanted


def test_a_server_without_ranges_gives_whole_shards(fetch, hub):
    hub.has_ranges = False
    assert "only whole files" in fetch()


def test_a_damaged_tensor_is_fetched_again(fetch, hub, tmp_path):
    fetch()
    file = max((tmp_path / "fetched").iterdir(), key=lambda file: file.stat().st_size)
    whole, before = file.read_bytes(), len(hub.requests)
    file.write_bytes(bytes(8) + whole[8:])
    fetch()
    assert (file.read_bytes(), len(hub.requests)) == (whole, before + 1)


def test_a_gated_model_takes_a_token_which_is_written_nowhere(compiled, fetch, hub):
    hub.token = TOKEN
    assert "if the model is gated" in fetch(status=2)
    refusal = fetch(status=2, HF_TOKEN=TOKEN + "x")
    assert "the one that is set may not" in refusal
    assert TOKEN not in refusal + fetch(HF_TOKEN=TOKEN)
    written = [file for file in compiled.folder.glob("*/bundles/**/*") if file.is_file()]
    assert written
    assert not [file for file in written if TOKEN.encode() in file.read_bytes()]


def test_a_proxy_is_used(fetch, hub):
    with mock_hub.serving() as proxy:
        proxy.commits = hub.commits
        fetch(http_proxy=f"http://{proxy.address}")
        assert proxy.sent > hub.sent == 0


@pytest.mark.parametrize("kind", ["parts", "whole"])
def test_other_bytes_and_a_missing_shard_are_named(kind, fetch, hub):
    files = hub.commits[mock_hub.FIRST]
    hub.commits[mock_hub.FIRST] = {name: content[::-1] for name, content in files.items()}
    assert '.safetensors of "org/model" arrived damaged' in fetch(kind=kind, status=1)
    hub.commits[mock_hub.FIRST] = {}
    assert "has no file model-0" in fetch(kind=kind, status=2)
    hub.commits[mock_hub.FIRST] = files
    fetch(kind=kind)


def test_a_full_disk_is_named(fetch):
    assert "--fetch-to" in fetch(status=1, limit=1000)
    fetch()


def test_a_folder_with_a_missing_or_wrong_shard_is_refused(compiled, fetch, hub, tmp_path):
    folder = shutil.copytree(compiled.folder / "shards", tmp_path / "copy")
    for file in folder.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert ".safetensors: is damaged" in fetch(f"--weights={folder}", status=2)
    assert "weights is missing" in fetch(f"--weights={tmp_path}", status=2)
    fetch(f"--weights={folder}", f"--weights={compiled.folder}/shards")
    assert not hub.requests


def test_the_bundle_of_a_model_in_a_folder_asks_for_that(compiled, tmp_path):
    shutil.copy(compiled.folder / "rows.safetensors", tmp_path)
    job = write(tmp_path, str(compiled.folder / "shards"))
    said = nebula("compile", job, "--fetch-weights", "--out", tmp_path / "bundles").stderr
    assert "--weights MODEL_FOLDER" in said
    command = [tool("neb-run"), tmp_path / "bundles/rented", "--fetch"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "name it with --weights" in done.stderr) == (2, True)


def test_under_nebula_run_a_cloud_downloads_its_share_or_is_sent_it(compiled, hub, hosts, tmp_path):
    job, home = compiled.folder / "job.toml", hub.environment(tmp_path / "hf") | {"HF_TOKEN": TOKEN}
    hub.token = TOKEN
    far = {"HF_ENDPOINT": home["HF_ENDPOINT"]}
    hosts.add("allowed", environment=far | {"HF_TOKEN": TOKEN})
    refused = hosts.add("refused", environment=far)

    def run(out, host):
        return hosts.run(job, tmp_path / out, f"--set=cloud.rented.ssh={host}", *PINNED, env=home)

    said = run("downloaded", "allowed")
    assert 'Cloud "rented": downloading' in said
    assert "of weights to" not in said
    said = run("sent", "refused")
    assert "cannot fetch its weights, so home sends them" in said
    assert losses(tmp_path / "sent") == losses(tmp_path / "downloaded")
    files = list(filter(Path.is_file, refused.home.rglob("*")))
    assert not [file for file in files if TOKEN.encode() in file.read_bytes()]

    # Another run finds them there, and mends only what is damaged.
    damaged = max(refused.home.glob("*/weights/*"), key=lambda file: file.stat().st_size)
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-100])
    assert f"Sending {len(whole) / 1000:.3g} kB of weights" in run("again", "refused")
    assert damaged.read_bytes() == whole
