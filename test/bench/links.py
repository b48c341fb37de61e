"""Times the reference workload on two one-thread clouds, across slow links.

  slow-link   10 Mbit/s and 50 ms against no limit and no codec, with the data shared and at home
  schedules   the same link under each schedule
  low-rank    the split at block 3 and rank 8, at 1 Mbit/s and 50 ms against no limit
  peer        beside torch.distributed.pipelining, between namespaces that tc limits; needs root
  prediction  predicted against measured steps, from 1 to 1,000 Mbit/s and 0 to 200 ms
  sweep       the planner's choice against pinned cuts and micro-batch counts
  large       the time and memory that planning examples/llama-70b takes

The jobs of a part run in turn, and each figure is the median over the rounds of a round's median
step.
"""

import argparse
import contextlib
import json
import os
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import namespaces
from reference import read_metrics, run_quietly
from workloads import PRETRAINED_REFERENCE, WARMUP_STEPS, write_job

SECOND_CLOUD = """
[[cloud]]
name = "rented"
threads = 1
[[link]]
between = ["home", "rented"]
"""
SHARED = {"data.share_with": "rented"}
WHOLE = {"link.0.forward": "none", "link.0.backward": "none"}


def link(megabits: float, milliseconds: float) -> dict[str, str]:
    return {"link.0.bandwidth": f"{megabits}Mbit/s", "link.0.rtt": f"{milliseconds}ms"}


class Pair:
    """A compiled job. Calling it runs both clouds, and returns the median step."""

    def __init__(self, job: Path, settings: Mapping[str, Any]) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=job.parent))
        options = [f"--set={key}={value}" for key, value in settings.items()]
        if "[[data]]" not in job.read_text():
            options.append("--set=data.trust=rented")
        run_quietly("nebula", "compile", job, *options, "--out", self.folder / "bundles")
        self.plan = json.loads((self.folder / "bundles/plan.json").read_text())
        self.wire_bytes, self.step_seconds = 0, 0.0
        self.steps, self.far_steps = [], []

    def __call__(self) -> float:
        with socket.create_server(("127.0.0.1", 0)) as port:
            dial = f"--peer=rented=127.0.0.1:{port.getsockname()[1]}"
            commands = {
                "rented": ["neb-run", "--slow-links", f"--listen-fd={port.fileno()}"],
                "home": ["neb-run", "--slow-links", dial],
            }
            return self.run(commands, pass_fds=[port.fileno()])

    def between(self, hosts: Mapping[str, str]) -> float:
        address = f"{namespaces.ADDRESSES['rented']}:7400"
        options = {"rented": f"--listen={address}", "home": f"--peer=rented={address}"}
        return self.run(
            {c: ["ip", "netns", "exec", hosts[c], "neb-run", options[c]] for c in hosts}
        )

    def run(self, commands: Mapping[str, list[str]], **options: Any) -> float:
        runs = self.folder / "runs"
        processes = [
            subprocess.Popen(
                [*command, self.folder / "bundles" / cloud, "--out", runs / cloud],
                stderr=subprocess.PIPE,
                text=True,
                **options,
            )
            for cloud, command in commands.items()
        ]
        logs = [process.communicate()[1] for process in processes]
        if any(process.returncode for process in processes):
            sys.exit("neb-run failed:\n" + "".join(logs))
        steps = self.steps = read_metrics(runs / "home")
        self.far_steps = read_metrics(runs / "rented")
        shutil.rmtree(runs)
        self.wire_bytes = sum(step["wire_bytes"] for step in steps)
        self.step_seconds = sum(step["seconds"] for step in steps)
        return statistics.median(step["seconds"] for step in steps[WARMUP_STEPS:])

    def __str__(self) -> str:
        (wan,) = self.plan["links"]
        cut = self.plan["route"][1]["first_weight"].removeprefix("bert.encoder.")
        return (
            f"{self.plan['micro_batches']:2} micro-batches, {wan['forward']} / {wan['backward']}, "
            f"{self.wire_bytes // self.plan['steps'] // 1000} kB a step, cut at {cut}"
        )


class Bench:
    def __init__(self, folder: Path, rounds: int, steps: int) -> None:
        self.rounds = rounds
        self.job = write_job(replace(PRETRAINED_REFERENCE, timed_steps=steps), folder, 1, Path())
        self.job.write_text(self.job.read_text().replace('"local"', '"home"') + SECOND_CLOUD)

    def medians(self, sides: Mapping[str, Callable[[], float]]) -> dict[str, float]:
        rounds = [{name: run() for name, run in sides.items()} for _ in range(self.rounds)]
        return {name: statistics.median(each[name] for each in rounds) for name in sides}

    def compare(self, jobs: Mapping[str, Mapping[str, Any]]) -> None:
        """Gives each job's throughput as a share of the first one's."""
        pairs = {name: Pair(self.job, settings) for name, settings in jobs.items()}
        seconds = self.medians(pairs)
        for name, pair in pairs.items():
            step, predicted = seconds[name], pair.plan["predicted_seconds_per_step"]
            print(
                f"  {name:26} {step:6.3f} s {next(iter(seconds.values())) / step:5.0%}  "
                f"predicted {predicted:6.3f} s ({predicted / step - 1:+4.0%})  {pair}",
                flush=True,
            )
            shutil.rmtree(pair.folder)

    def slow_link(self) -> None:
        slow = link(10, 50)
        self.compare(
            {
                "unslowed, no codec": SHARED | WHOLE,
                "data shared": SHARED | slow,
                "data at home": slow,
            }
        )

    def schedules(self) -> None:
        slow = SHARED | link(10, 50)
        kinds = ["auto", "1f1b", "gpipe", "blocking"]
        self.compare({kind: slow | {"plan.schedule": kind} for kind in kinds})

    def low_rank(self) -> None:
        split = SHARED | {"model.low_rank_split.block": 3, "model.low_rank_split.rank": 8}
        self.compare({"unslowed": split, "1 Mbit/s, 50 ms": split | link(1, 50)})

    def prediction(self) -> None:
        links = product([1000, 100, 10, 1], [0, 50, 200])
        self.compare({f"{rate} Mbit/s, {rtt} ms": SHARED | link(rate, rtt) for rate, rtt in links})

    def sweep(self) -> None:
        slow = SHARED | link(10, 50)
        (wan,) = Pair(self.job, slow).plan["links"]
        pinned = slow | {"link.0.forward": wan["forward"], "link.0.backward": wan["backward"]}
        cuts = ["2.attention", "2.intermediate", "3.attention", "3.intermediate"]
        jobs = {
            f"{cut}, {count}": pinned | {"partition.cuts": cut, "train.micro_batches": count}
            for cut, count in product(cuts, [4, 8, 16, 32])
        }
        self.compare({"the planner's": slow} | jobs)

    @contextlib.contextmanager
    def pytorch(self, hosts: Mapping[str, str]) -> Iterator[Callable[[str], float]]:
        script = Path(__file__).with_name("pytorch_pipeline.py")
        environment = {"GLOO_SOCKET_IFNAME": namespaces.INTERFACE, "OMP_NUM_THREADS": "1"}
        with contextlib.ExitStack() as stack:
            ranks: list[Any] = []
            for rank, host in enumerate(hosts.values()):
                command = [sys.executable, script, self.job, str(rank)]
                process = subprocess.Popen(
                    ["ip", "netns", "exec", host, *command, f"{namespaces.ADDRESSES['home']}:7401"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | environment,
                )
                ranks.append(stack.enter_context(process))

            # Loading must be over before anything is timed.
            for process in ranks:
                process.stdout.readline()

            def run(wire: str) -> float:
                for process in ranks:
                    print(wire, file=process.stdin, flush=True)
                lines = [rank.stdout.readline() or sys.exit("PyTorch failed") for rank in ranks]
                return statistics.median(json.loads(lines[0]))

            yield run
            for process in ranks:
                process.stdin.close()

    def peer(self) -> None:
        nebula = Pair(self.job, SHARED | link(10, 0))
        with namespaces.two_hosts("10mbit") as hosts:
            before = namespaces.counted_bytes(hosts["home"])
            nebula.between(hosts)
            counted = namespaces.counted_bytes(hosts["home"]) - before
            with self.pytorch(hosts) as pytorch:
                sides = {
                    "Nebula": lambda: nebula.between(hosts),
                    "PyTorch": lambda: pytorch("float32"),
                    "PyTorch, fp16 at the cut": lambda: pytorch("float16"),
                }
                seconds = self.medians(sides)
        for name, step in seconds.items():
            print(f"  {name:26} {step:6.3f} s, {step / seconds['Nebula']:.2f} times Nebula's")
        print(f"  Nebula: {nebula}")
        print(f"  It reported {nebula.wire_bytes / counted:.1%} of the interface's {counted} bytes")

    def large(self) -> None:
        """With an empty cache, so the time includes tracing the model."""
        job = Path(__file__).parents[2] / "examples/llama-70b/job.toml"
        environment = os.environ | {"NEBULA_CACHE_DIR": str(self.job.parent / "cache")}
        start = time.perf_counter()
        subprocess.run(["nebula", "plan", job], check=True, env=environment)
        memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        print(f"  {time.perf_counter() - start:.1f} s; the largest process took {memory >> 10} MiB")


def main() -> None:
    parts = ["slow-link", "schedules", "low-rank", "peer", "prediction", "sweep", "large"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="the default is slow-link")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed in each round")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), arguments.rounds, arguments.steps)
        for part in arguments.parts or parts[:1]:
            print(part, flush=True)
            getattr(bench, part.replace("-", "_"))()


if __name__ == "__main__":
    main()
