import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import mlp
import ssh_hosts
from harness import topology, write_job


@pytest.fixture
def mlp_job(tmp_path):
    """A job whose steps cost next to nothing, on two clouds. Its files lie in `tmp_path`."""
    random = np.random.default_rng(0)
    onnx.save(mlp.build(), tmp_path / "model.onnx")
    for name, rows in (("train", 200), ("eval", 50)):
        features = random.normal(size=(rows, mlp.FEATURES)).astype(np.float32)
        labels = features[:, : mlp.CLASSES].argmax(1)
        save_file({"x": features, "labels": labels}, tmp_path / f"{name}.safetensors")
    return write_job(
        tmp_path / "job.toml",
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "train.safetensors", "eval": "eval.safetensors"},
        train={"steps": 40, "batch_size": 16, "learning_rate": 0.02, "checkpoint_every": 10},
        **topology(2),
    )


@pytest.fixture
def hosts(tmp_path_factory):
    """Machines with SSH servers, which a test adds as it needs them."""
    with ssh_hosts.Hosts(tmp_path_factory.mktemp("hosts")) as machines:
        yield machines
