"""Whether Nebula computes the right numbers on this card."""

import shutil
import socket
from functools import cache, partial
from typing import Any

import numpy as np
from part import CONTENTS, NEB_RUN, Part, SkippedError, require
from safetensors.numpy import load_file

STEPS = CONTENTS["checked_steps"]
# How far a tensor's gradient, and any step's loss, may be from PyTorch's in fp32, as shares of it.
TOLERANCES = {"fp32": (1e-3, 1e-3), "tf32": (1e-2, 5e-3), "bf16": (6e-2, 2e-2)}
# initcheck would find nothing, since all our memory starts as zeros.
SANITIZERS = ("memcheck", "racecheck", "synccheck")


def compare(found: list[float], expected: list[float], tolerance: float) -> float:
    worst = max(abs(a - b) / max(b, 1) for a, b in zip(found, expected, strict=True))
    require(worst <= tolerance and np.isfinite(found).all(), f"{found}, and not {expected}")
    return worst


@cache
def losses_of(part: Part, job: str) -> list[float]:
    return part.train(job, STEPS).each_step("loss")


def match_pytorch(part: Part, job: str) -> dict[str, Any]:
    for_gradients, for_losses = TOLERANCES[CONTENTS["jobs"][job]["precision"]]
    file = part.scratch / "gradients.safetensors"
    # The gradients are of the third step, since half of LoRA's start as zeros.
    run = part.train(job, 3, "--set=train.checkpoint_every=1")
    options = (f"--gradients={file}", f"--at={run.state(2, 'weights')}")
    expected = part.pytorch(job, STEPS, f"--bundle={part.bundle(job)}", *options)
    before, after = (load_file(run.state(step, "optimizer")) for step in (2, 3))
    gradients = load_file(file)
    ours = {n: (after[f"{n}.exp_avg"] - 0.9 * before[f"{n}.exp_avg"]) / 0.1 for n in gradients}
    # Some gradients, as of the keys' bias, are zero but for rounding.
    floor = 1e-3 * max(np.linalg.norm(gradient) for gradient in gradients.values())
    errors = {
        name: np.linalg.norm(ours[name] - gradient) / max(np.linalg.norm(gradient), floor)
        for name, gradient in gradients.items()
    }
    wrong = {name: float(error) for name, error in errors.items() if not error <= for_gradients}
    require(not wrong, f"these gradients differ: {wrong}")
    return {
        "tensors": len(errors),
        "worst_gradient": float(max(errors.values())),
        "worst_loss": compare(losses_of(part, job), expected["losses"], for_losses),
    }


def match_cpu(part: Part, job: str) -> float:
    steps, run = min(STEPS, 5), part.new_run()
    part.call(*part.command(part.bundle(job, arch="cpu"), steps, run))
    found = part.train(job, steps).each_step("loss")
    return compare(found, run.each_step("loss"), TOLERANCES["bf16"][1])


def resume(part: Part, job: str) -> str:
    whole, halves = part.train(job, STEPS), part.train(job, STEPS // 2)
    part.call(*part.command(part.bundle(job), STEPS, halves))
    for kind in ("weights", "optimizer"):
        ours, again = (load_file(run.state(STEPS, kind)) for run in (whole, halves))
        other = [name for name in ours if ours[name].tobytes() != again[name].tobytes()]
        require(not other, f"these have other bits after a resume: {other}")
    return "the same bits"


def two_clouds(part: Part) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    home, far = part.new_run(), part.new_run()
    listener = part.command(part.bundle("two clouds", "far"), STEPS, far)
    with part.started(*listener, f"--listen={address}") as finish:
        part.call(*part.command(part.bundle("two clouds"), STEPS, home), f"--peer=far={address}")
        finish()
    return compare(home.each_step("loss"), losses_of(part, "llama fp32"), TOLERANCES["fp32"][1])


def two_cards(part: Part, job: str) -> float:
    if part.machine["cards"] < 2 or not shutil.which("mpirun"):
        raise SkippedError("NCCL needs two cards and Open MPI")
    launcher = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2")
    found = part.train(job, STEPS, under=launcher).each_step("loss")
    return compare(found, losses_of(part, "llama fp32"), TOLERANCES["fp32"][1])


def huge_tensor(part: Part) -> dict[str, float]:
    whole, chunks = (part.train(f"logits {form}", 2) for form in ("whole", "in chunks"))
    keys = ("loss", "gradient_norm")
    return {key: compare(whole.each_step(key), chunks.each_step(key), 5e-3) for key in keys}


def sanitize(part: Part, tool: str) -> str:
    if part.torch_device != "cuda" or not shutil.which("compute-sanitizer"):
        raise SkippedError("it needs compute-sanitizer and a real card")
    only_ours = ("--kernel-name", "kns=neb_")
    sanitizer = ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *only_ours)
    part.train("llama bf16", 1, under=sanitizer, most_seconds=60)
    return "no finding"


def check(part: Part) -> None:
    self_test = (NEB_RUN, "--self-test", f"--device=cuda.{part.arch}")
    part.record("self-test", lambda: part.call(*self_test).splitlines()[-1])
    for job in CONTENTS["checked"]:
        part.record(f"{job} against PyTorch", partial(match_pytorch, part, job))
    part.record("int4 against the CPU", partial(match_cpu, part, "int4"))
    part.record("resume", partial(resume, part, "llama bf16"))
    part.record("two clouds on one card", partial(two_clouds, part))
    part.record("a tensor of over 2^31 elements", partial(huge_tensor, part))
    for job in ("two replicas", "two devices"):
        part.record(job, partial(two_cards, part, job))
    for tool in SANITIZERS:
        part.record(tool, partial(sanitize, part, tool))
