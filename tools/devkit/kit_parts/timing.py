"""How fast Nebula is on this card: beside PyTorch, and with other sizes where we had to guess."""

import json
import shutil
import statistics
from collections import Counter
from functools import partial
from typing import Any

from part import CONTENTS, Part

# The first steps assemble kernels and record graphs, on both sides.
WARMUP_STEPS, TIMED_STEPS = 3, 5
STEPS = WARMUP_STEPS + TIMED_STEPS


def summarize(seconds: list[float], memory: int) -> dict[str, Any]:
    step = statistics.median(seconds[WARMUP_STEPS:])
    return {"ms_a_step": round(1e3 * step, 2), "peak_gib": round(memory / 2**30, 2)}


def time_nebula(part: Part, job: str, **environment: str) -> dict[str, Any]:
    run = part.train(job, STEPS, under=(), **environment)
    summary = json.loads((run.folder / "summary.json").read_text())
    found = summarize(run.each_step("seconds"), summary["peak_memory_bytes"]["home"])
    shutil.rmtree(run.folder)
    return found | {"attention": environment.get("NEBULA_ATTENTION", part.last_attention())}


def time_pytorch(part: Part, job: str, *options: str) -> dict[str, Any]:
    printed = part.pytorch(job, STEPS, *options)
    return summarize(printed["seconds"], printed["memory"])


def profile(part: Part, job: str, **environment: str) -> dict[str, Any]:
    """A profile waits for each kernel, so its times include the launch."""
    found = time_nebula(part, job, **environment)
    trace = (
        part.train(job, WARMUP_STEPS, "--profile", under=(), **environment).folder / "trace.json"
    )
    times: dict[str, list[float]] = {}
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event.get("cat") == "op":
            times.setdefault(event["name"], []).append(event["dur"])
    each_step = {n: statistics.median(all) * len(all) / WARMUP_STEPS for n, all in times.items()}
    slowest = Counter({name: round(time) for name, time in each_step.items()}).most_common(40)
    return found | {"microseconds_a_step": dict(slowest)}


def compare(part: Part) -> None:
    """Compiling takes PyTorch longest, so that comes last."""
    plain = [job for job in CONTENTS["timed"] if not CONTENTS["jobs"][job]["is_quantized"]]
    for job in CONTENTS["timed"]:
        part.record(f"{job}, Nebula", partial(time_nebula, part, job))
        shutil.rmtree(part.scratch / "weights", ignore_errors=True)
        if job in plain:
            part.record(f"{job}, PEFT", partial(time_pytorch, part, job))
    for job in plain:
        part.record(f"{job}, PEFT compiled", partial(time_pytorch, part, job, "--compile"))


def vary(part: Part) -> None:
    for job in CONTENTS["varied"]:
        part.record(job, partial(profile, part, job))
    part.record("our own attention", partial(profile, part, "usual", NEBULA_ATTENTION="own"))
