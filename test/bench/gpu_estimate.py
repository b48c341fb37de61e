"""Counts the operations, bytes and launches of programs compiled for a GPU. It needs no GPU, and
its times are estimates, not measurements.

  tools/dev bench gpu_estimate step memory

step    Qwen2.5-7B with LoRA in bf16, on one row of 2,048 tokens, for an H100
memory  what Llama 3.1 8B with int4 and LoRA takes of one card, on two such rows
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

from google.protobuf import descriptor_pb2, message_factory

import gpu_workloads as workloads

TOKENS = 2048
# What an H100 is taken to keep up, in a second. Its stated peaks are 989e12 and 3.35e12.
PRODUCT_FLOPS, ATTENTION_FLOPS, BYTES = 690e12, 370e12, 2.5e12
# The least that a launch within a CUDA graph takes, however little it does.
LAUNCH_SECONDS = 2e-6
MOST_RANK = 64


@dataclass(frozen=True)
class Count:
    launches: float = 0
    flops: float = 0
    bytes: float = 0
    seconds: float = 0

    def __add__(self, other):
        return Count(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor):
        return Count(*(value * factor for value in astuple(self)))


def launch(flops, moved, rate=PRODUCT_FLOPS):
    """Arithmetic and memory overlap. No credit is taken for what the cache holds."""
    return Count(1, flops, moved, max(flops / rate, moved / BYTES, LAUNCH_SECONDS))


@cache
def program_class():
    schema = Path(__file__).parents[2] / "backends/cuda/Program.proto"
    command = ["protoc", f"-I{schema.parent}", "--descriptor_set_out=/dev/stdout", schema]
    files = descriptor_pb2.FileDescriptorSet.FromString(subprocess.check_output(command)).file
    return message_factory.GetMessages(files)["neb.cuda.format.Program"]


def read_program(bundle):
    return program_class().FromString((bundle / "program/program.pb").read_bytes())


def count_product(gemm):
    operands = gemm.k * (gemm.m + gemm.n) * (2 if gemm.arithmetic == gemm.BF16 else 4)
    result = gemm.m * gemm.n * (2 if gemm.rounds_result else 4) * (1 + gemm.accumulate)
    return launch(2 * gemm.m * gemm.n * gemm.k * gemm.batch, (operands + result) * gemm.batch)


def count_attention(form):
    """The gradient takes four kernels: one for each query's mean, one of four products that stores
    the scores' gradient, one that reads that again, and one that sums heads which share keys."""
    shapes = {tensor.role: tensor.shape for tensor in form.tensors}
    rows, heads, queries, width = shapes[form.QUERY]
    scores = rows * heads * queries * shapes[form.KEY][2] / (2 if form.causal else 1)
    product, tensor = 2 * scores * width, 2 * math.prod(shapes[form.QUERY])
    keys = 2 * math.prod(shapes[form.KEY])
    if not form.is_gradient:
        return launch(2 * product, 2 * (tensor + keys), ATTENTION_FLOPS)
    return (
        launch(0, 2 * tensor)
        + launch(4 * product, 2 * scores + 4 * tensor + 2 * keys, ATTENTION_FLOPS)
        + launch(product, 2 * scores + tensor + keys, ATTENTION_FLOPS)
        + launch(0, 2 * (tensor + keys))
    )


def count_commands(program, label, commands):
    for command in commands:
        match command.WhichOneof("work"):
            case "choice":
                for _, count in count_commands(program, label, command.choice.by_cudnn):
                    yield "Attention", count
            case "attention":
                yield "Attention", count_attention(program.attention_forms[command.attention.form])
            case "gemm":
                is_narrow = min(command.gemm.m, command.gemm.n, command.gemm.k) <= MOST_RANK
                yield (
                    "LoRA's products" if is_narrow else "Large products",
                    count_product(command.gemm),
                )
            case _:
                assert not label.startswith("attention") or "attention" not in (
                    program.kernels[command.launch.kernel].name
                ), "our own attention has no estimate"
                kind = "Cross-entropy" if "cross_entropy" in label else "Fused kernels"
                yield kind, launch(0, command.launch.moved_bytes)


def count_stages(program, is_update):
    counts = defaultdict(Count)
    for stage in program.stages:
        if bool(re.match("norm|update", stage.name)) == is_update:
            for step in stage.steps:
                for kind, count in count_commands(program, step.label, step.commands):
                    counts["Optimizer" if is_update else kind] += count
    return counts


def compile_job(folder, config, rows, *settings):
    job = workloads.write_job(folder, config, rows, TOKENS)
    options = [f"--set={setting}" for setting in settings]
    command = ["nebula", "compile", job, *options, "--fetch-weights", "--out", folder / "bundles"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder / "bundles/home"


def count_spills(bundle):
    """The kernels that ptxas gives too few registers for sm_90, and all kernels."""
    ptxas = shutil.which("ptxas") or "/usr/local/cuda/bin/ptxas"
    command = [ptxas, "-arch=sm_90", "--verbose", bundle / "program/kernels.ptx", "-o", os.devnull]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    spilled = [int(count) for count in re.findall(r"(\d+) bytes spill stores", said)]
    return sum(map(bool, spilled)), len(spilled)


def step(folder):
    whole = compile_job(folder / "whole", workloads.QWEN_7B, 1)
    program = read_program(whole)
    counts = count_stages(program, False) | count_stages(program, True)
    print(f"{'Estimate':16} {'launches':>8} {'TFLOP':>7} {'GB':>7} {'ms':>7}")
    for kind, it in [*sorted(counts.items()), ("A step", sum(counts.values(), Count()))]:
        print(
            f"{kind:16} {it.launches:8.0f} {it.flops / 1e12:7.2f} {it.bytes / 1e9:7.2f} "
            f"{it.seconds * 1e3:7.1f}"
        )
    layers = workloads.QWEN_7B["num_hidden_layers"]
    short = read_program(
        compile_job(folder / "two", workloads.with_layers(workloads.QWEN_7B, 2), 1)
    )
    moved = counts["Fused kernels"].bytes - count_stages(short, False)["Fused kernels"].bytes
    print(f"A layer's fused kernels move {moved / (layers - 2) / 1e9:.3f} GB.")
    print("{} of {} kernels spill.".format(*count_spills(whole)))


def memory(folder):
    compile_job(folder, workloads.LLAMA_8B, 2, "model.quantize=int4", "cloud.home.memory=7.4GiB")
    plan = json.loads((folder / "bundles/plan.json").read_text())
    (device,) = plan["clouds"][0]["devices"]
    print(
        f"The program takes {device['compiled_memory_bytes'] / 2**30:.2f} GiB, "
        f"{'with' if device['recomputes'] else 'without'} recomputation."
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {"step": step, "memory": memory}
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--out", type=Path, help="keeps the jobs and bundles here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts:
            parts[name]((arguments.out or Path(scratch)) / name)


if __name__ == "__main__":
    main()
