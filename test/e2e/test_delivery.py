"""What crosses to a machine when its files are brought up to date, and what comes back."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import wait_until
from nebula.remote import machines, worker_folder
from nebula.remote.copies import Copy
from nebula.remote.delivery import Delivery
from nebula.remote.site import Site
from nebula.remote.ssh import Disconnected
from nebula.remote.state import Deployment, Place
from nebula.training.folder import TrainingFolder

TENSOR_BYTES = 400_000


@pytest.fixture
def site(hosts, tmp_path):
    hosts.add("gpu")
    site = Site(
        Place("far", "gpu", str(hosts.config), None), tmp_path.name, TrainingFolder(tmp_path)
    )
    site.connect()
    yield site
    site.disconnect()


def test_only_the_tensors_that_a_machine_lacks_are_sent(site, hosts, tmp_path):
    worker, cable = worker_folder.installed(), hosts["gpu"].cable
    with site.session("install", worker.name) as session:
        session.input.write(worker.archive().read_bytes())
    assert machines.neb_run(site, "--version").startswith("neb-run")
    there = hosts["gpu"].home / site.path
    tensors = {name: np.frombuffer(os.urandom(TENSOR_BYTES), np.uint8) for name in "abcdef"}

    def prepare(**contents):
        files = {}
        for name, held in contents.items():
            file = files[f"bundle/{name} $(it's)/w.safetensors"] = tmp_path / f"{name}.safetensors"
            save_file({key: tensors[key] for key in held}, file)
        return files, Delivery(site, files, "bundle")

    def tensors_sent(**contents):
        before = cable.sent
        files, delivery = prepare(**contents)
        delivery.make(lambda size: None)
        arrived = {str(f.relative_to(there)): f for f in there.rglob("*") if f.is_file()}
        assert arrived.keys() == files.keys()
        assert all(arrived[name].read_bytes() == files[name].read_bytes() for name in files)
        return round((cable.sent - before) / TENSOR_BYTES)

    assert tensors_sent(one="ab", two="c") == 3
    assert tensors_sent(one="ab", two="c") == 0
    assert tensors_sent(one="cd", two="ab") == 1
    assert tensors_sent(three="acd") == 0
    assert [path.name for path in (there / "bundle").iterdir()] == ["three $(it's)"]

    def break_off(size):
        if size == TENSOR_BYTES and (pieces := next(counted)) == 3:
            raise Disconnected(f"after {pieces}")

    counted = iter(range(1, 9))
    with pytest.raises(Disconnected):
        prepare(three="bef")[1].make(break_off)
    wait_until(lambda: len(list(there.glob("incoming/*"))) == 4)
    assert tensors_sent(three="bef") <= 1


def test_the_copy_at_home_follows_a_file_that_grows_and_is_cut(site, hosts, tmp_path):
    deployment = Deployment(1, "", "", "", [], [], 9, 0, 0, 0, 1, is_mirrored_here=False)
    run = hosts["gpu"].home / site.path / "run-1"
    run.mkdir(parents=True)
    (run / "run.json").write_text('{"cloud": "far"}\n')
    copied = tmp_path / "clouds/far/metrics.jsonl"

    def lines(*losses):
        return "".join(json.dumps({"step": n, "loss": x}) + "\n" for n, x in enumerate(losses, 1))

    for texts in [
        [lines(1), lines(1, 2, 3) + '{"step": 4, "lo', lines(1, 2, 3, 4), lines(1, 2)],
        [lines(1, 5, 6, 7), lines(1, 5, 8, 9, 9), lines(3), "", lines(4, 4)],
    ]:
        copy = Copy(site, deployment, TrainingFolder(tmp_path))
        with copy.watching() as session:
            for text in texts:
                (run / "metrics.jsonl").write_text(text)
                assert copy.update(session).state == "idle"
                assert copied.read_text() == text[: text.rfind("\n") + 1]
                assert copy.step == text.count("\n")

    (run.parent / "ready").write_text(deployment.stamp)
    with copy.watching() as session:
        assert copy.update(session).is_sound
        run.rename(run.with_name("lost"))
        assert not copy.update(session).is_sound
    assert copied.read_text() == lines(4, 4)
