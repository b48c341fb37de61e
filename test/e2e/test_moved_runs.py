"""Checkpoints in other hands than their own run's: `compile --from` and `export`."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bare_clouds
from harness import checkpoint, losses, nebula, settings, topology, write_job

LORA = settings(
    {"model.lora.rank": 2, "model.lora.alpha": 4, "model.lora.targets": "[layer1,layer2]"}
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_stopped_given_a_new_rate_and_moved_from_three_clouds_to_two(tmp_path):
    import torch
    from torch import nn

    import onnx_training

    torch.manual_seed(0)
    layers = [nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)]
    model, rows = nn.Sequential(*layers, nn.Tanh(), nn.Linear(32, 3)), onnx_training.points(24)

    def job_of(name, steps, rate, clouds):
        (tmp_path / name).mkdir()
        train = {"optimizer": "adamw", "steps": steps, "learning_rate": rate}
        return onnx_training.Run(tmp_path / name, model, rows, train=train, partition={}, **clouds)

    before = job_of("before", 100_000, 0.01, topology(3, rtt="30ms"))
    assert before.compile().returncode == 0
    with bare_clouds.Run(before, before.folder / "clouds", "--slow-links") as run:
        run.start()
        run.reach(2)
        for process in run.processes.values():
            process.terminate()
        run.expect_exit(75)
        stopped = len(run.lines("home"))
        run.flags = settings({"train.learning_rate": 0.005, "train.steps": stopped + 2})
        run.finish()
    after, folders = job_of("after", stopped + 5, 0.003, topology(2)), run.folder.glob("*/")
    assert after.start("--from", *folders)[0] == [0, 0]

    starts = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer, expected = torch.optim.AdamW(model.parameters(), weight_decay=0), []
    for step, rate in enumerate([0.01] * stopped + [0.005] * 2 + [0.003] * 3):
        optimizer.param_groups[0]["lr"] = rate
        loss = after.loss_of({name: tensor.split(8)[step % 3] for name, tensor in rows.items()})
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    actual = losses(run.folder / "home") + losses(after.folder / "clouds/home")
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    trained = checkpoint(after.folder, stopped + 5, "weights")
    error = max(
        np.linalg.norm(trained[name] - weight.numpy()) / (weight - starts[name]).norm().item()
        for name, weight in model.state_dict().items()
    )
    print(f"stopped at step {stopped}; weights differ by {error:.1e} of what training added")
    assert error < 1e-4


def test_only_the_runs_own_model_takes_its_checkpoint(mlp_job, tmp_path):
    run, bundles = tmp_path / "run", tmp_path / "bundles"
    nebula("train", mlp_job, *LORA, "--out", run)

    def carry(*options, status=2):
        command = ["compile", mlp_job, *LORA, *options, "--out", bundles, "--from", run]
        return nebula(*command, status=status).stderr

    def export(*options):
        return nebula("export", mlp_job, run, *options, "--out", tmp_path, status=2).stderr

    assert "alpha = 4 }, and this job has" in carry("--set=model.lora.alpha=8")
    assert "which this job lacks" in carry("--set=model.lora.targets=[layer1]")
    assert "the earlier run has no" in carry("--set=model.lora.targets=[layer1,layer2,layer3]")
    assert not bundles.exists()
    carry(status=0)
    assert (bundles / "home/start/step-40").is_dir()
    nebula("compile", mlp_job, *LORA, "--out", bundles)
    assert not (bundles / "home/start").exists()

    assert "alpha = 4 }, and this job has" in export(*LORA, "--set=model.lora.alpha=8")
    model = onnx.load(tmp_path / "model.onnx")
    frozen = model.graph.initializer[0]
    frozen.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(frozen), frozen.name))
    onnx.save(model, tmp_path / "other.onnx")
    assert "from other weights" in export(*LORA, "--set=model.source=other.onnx")

    saved = run / "clouds/rented/checkpoints/step-40"
    state = json.loads((saved / "state.json").read_text())
    (saved / "state.json").write_text(json.dumps(state | {"history": "1"}))
    assert "two runs with different settings" in export(*LORA)
    (saved / "state.json").write_text(json.dumps(state))
    shutil.copy(run / "clouds/home/checkpoints/step-30/weights.safetensors", saved)
    assert "has changed since it was saved" in export(*LORA)
    assert not (tmp_path / "model").exists()


def test_between_syncs_each_data_parallel_cloud_carries_on_from_its_own_state(mlp_job, tmp_path):
    clouds = {"home": "train.safetensors", "rented": "eval.safetensors"}
    job = write_job(
        mlp_job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data=[{"name": f"at-{name}", "cloud": name, "train": clouds[name]} for name in clouds],
        train={"strategy": "data", "steps": 10, "sync_every": 5, "checkpoint_every": 8},
        **topology(2),
    )
    nebula("train", job, "--out", tmp_path / "run")
    shutil.rmtree(tmp_path / "run/clouds/rented/checkpoints/step-10")
    result = nebula("compile", job, "--out", tmp_path / "bundles", "--from", tmp_path / "run")
    assert 'passes over step 10: cloud "rented" has no checkpoint' in result.stderr

    for file in ("step-8/weights.safetensors", "step-8/optimizer.safetensors"):
        saved = [
            (tmp_path / f"run/clouds/{name}/checkpoints/{file}").read_bytes() for name in clouds
        ]
        carried = [(tmp_path / f"bundles/{name}/start/{file}").read_bytes() for name in clouds]
        assert carried == saved and saved[0] != saved[1]
