"""What the commands do for a cloud follows from its device's traits."""

import pytest

from harness import nebula, write_job
from nebula.report import tables
from nebula.report.runs import CloudRun, Run


@pytest.mark.parametrize(("device", "is_card"), [("cpu", False), ("cuda", True), ("npu", False)])
def test_slurm_is_asked_for_cards(device, is_card, tmp_path):
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model.onnx", "loss": "mse"},
        data={"train": "rows.safetensors"},
        cloud=[{"name": "home", "device": device}],
    )
    assert ("--gpus-per-task=1" in nebula("slurm", job).stdout) == is_card


@pytest.mark.parametrize(("arch", "measured"), [(None, True), ("sm_90", False)])
def test_a_cards_memory_is_not_compared_with_its_hosts(arch, measured, tmp_path):
    (tmp_path / "summary.json").write_text('{"peak_memory_bytes": {"home": 2000}}')
    cloud = CloudRun(tmp_path, {"cloud": "home"})
    plan = {
        "predicted_seconds_per_step": 1,
        "clouds": [{"name": "home", "busy_seconds_per_step": 1, "memory_bytes": 1000}],
        "job": {"cloud": [{"name": "home", "arch": arch}]},
    }
    run = Run("run", [{"seconds": 1}], [], {"home": cloud}, plan, {})
    name, *_, difference = tables.predictions(run).rows[-1]
    assert (name, difference == "+100%") == ("Memory in home", measured)
