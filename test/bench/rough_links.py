"""Times the reference workload on links that are unknown, change, or carry more than steps.

  unstated   10 Mbit/s between namespaces, with no bandwidth in the job, against the job that has it
  changing   the same on a link that goes from 100 to 10 Mbit/s and back
  steps      steps alone at 10 and at 5 Mbit/s and 50 ms, and on links twice as good, against no
             limit and no codec
  whole      a whole run at 10 Mbit/s and 50 ms, with a mirror and evaluations, and its prediction
  mirror     the last checkpoint's copy over an idle link of 50 Mbit/s and 150 ms
  long       what a link of 150 ms carries, beside one plain connection

All but `steps` and `whole` need root.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors.numpy import load_file, save_file

import namespaces
from harness import read_lines, settings
from links import SECOND_CLOUD, SHARED, WHOLE, Pair, link
from reference import read_metrics
from workloads import PRETRAINED_REFERENCE, write_job

ADDRESS = f"{namespaces.ADDRESSES['rented']}:7400"
MIRRORED = {"cloud.rented.mirror_to": "home"}
STEPS_AT_A_RATE = 16
PLAIN_SENDER = """
import socket, sys, time
with socket.create_server((sys.argv[1], 7401)) as server:
    print(flush=True)
    peer, block = server.accept()[0], bytes(1 << 20)
    while True:
        peer.sendall(block)
"""
PLAIN_RECEIVER = """
import socket, sys, time
peer, start, counted = socket.create_connection((sys.argv[1], 7401)), time.monotonic(), 0
while (age := time.monotonic() - start) < 8:
    counted += len(peer.recv(1 << 20)) * (age > 4)
print(8 * counted / 4)
"""


def reference_job(folder, steps, **changes):
    workload = replace(PRETRAINED_REFERENCE, timed_steps=steps - 1, **changes)
    job = write_job(workload, Path(tempfile.mkdtemp(dir=folder)), 1, Path())
    job.write_text(job.read_text().replace('"local"', '"home"') + SECOND_CLOUD)
    return job


@contextmanager
def running(pair, hosts, option="--out"):
    """Yields what the home cloud writes, and a list that gets what the clouds have printed."""
    runs, said = Path(tempfile.mkdtemp(dir=pair.folder)), []
    own = {"rented": f"--listen={ADDRESS}", "home": f"--peer=rented={ADDRESS}"}
    processes = [
        subprocess.Popen(
            [
                *("ip", "netns", "exec", hosts[cloud], "neb-run", pair.folder / "bundles" / cloud),
                *(own[cloud], f"{option}={runs / cloud}"),
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for cloud in hosts
    ]
    yield runs / "home", said
    said += [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit("neb-run failed:\n" + "".join(said))


def follow(folder, rates):
    """Each rate lasts STEPS_AT_A_RATE steps, of which those from the tenth on count."""
    job = reference_job(folder, STEPS_AT_A_RATE * len(rates))
    brief = {"train.steps": 8, "train.checkpoint_every": 0}
    stated = {}
    with namespaces.two_hosts() as hosts:
        for rate in set(rates):
            namespaces.limit(hosts, f"{rate}mbit")
            pair = Pair(job, SHARED | brief | link(rate, 0))
            stated[rate] = pair.between(hosts), pair.plan["links"][0]["forward"]
        namespaces.limit(hosts, f"{rates[0]}mbit")
        with running(Pair(job, SHARED), hosts) as (run, _):
            for index, rate in enumerate(rates):
                while len(read_metrics(run)) < index * STEPS_AT_A_RATE:
                    time.sleep(0.02)
                namespaces.limit(hosts, f"{rate}mbit")
    seconds = [step["seconds"] for step in read_metrics(run)]
    for index, rate in enumerate(rates):
        own = statistics.median(seconds[index * STEPS_AT_A_RATE :][9:STEPS_AT_A_RATE])
        step, codec = stated[rate]
        print(f"  {rate:3} Mbit/s {own:.3f} s, {step / own:.0%} of the stated job's, with {codec}")
    for line in read_lines(run / "codecs.jsonl"):
        print(f"  from step {line['step']}: {line['bits']['home/rented']} bits")


def unstated(folder):
    follow(folder, [10])


def changing(folder):
    follow(folder, [100, 10, 100])


def steps(folder):
    job = reference_job(folder, 8)
    pairs = {"unslowed": Pair(job, SHARED | WHOLE)}
    links = [(10, 50), (5, 50), (20, 25), (10, 25)]
    pairs |= {"{} Mbit/s, {} ms".format(*it): Pair(job, SHARED | link(*it)) for it in links}
    rounds = [{name: run() for name, run in pairs.items()} for _ in range(3)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in pairs}
    for name, step in seconds.items():
        print(f"  {name:17} {step:.3f} s {seconds['unslowed'] / step:5.0%}  {pairs[name]}")


def whole(folder):
    """Times from the clouds' start to their end. 256 rows are evaluated."""
    job = reference_job(folder, 200)
    rows = load_file(job.with_name("train.safetensors"))
    save_file({name: rows[name][:256] for name in rows}, job.with_name("eval.safetensors"))
    common = SHARED | MIRRORED | {"train.eval_every": 50}
    common |= {"data.eval": job.with_name("eval.safetensors"), "data.trust": "rented"}
    # The plan is to know this machine's speed, as it would from `nebula probe`.
    speeds = [f"cloud.{cloud}.speed" for cloud in ("home", "rented")]
    trial = Pair(job, SHARED | WHOLE | {"train.steps": 8} | dict.fromkeys(speeds, 1))
    speed = trial.plan["predicted_seconds_per_step"] / trial()
    common |= dict.fromkeys(speeds, speed)
    times = []
    for values in (common | WHOLE, common | link(10, 50)):
        command = ["nebula", "plan", job, "--json", *settings(values)]
        plan = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        pair, start = Pair(job, values), time.perf_counter()
        pair()
        times.append(time.perf_counter() - start)
        print(
            f"  {times[-1]:.1f} s, {times[0] / times[-1]:.0%}; predicted "
            f"{plan['predicted_seconds']:.1f} s; steps took {pair.step_seconds:.1f} s; the "
            f"mirror has {plan['clouds'][1]['checkpoint_bytes'] / 1e6:.0f} MB",
            flush=True,
        )


def mirror(folder):
    """Times from the last checkpoint's saving to its copy's."""
    job = reference_job(folder, 2)
    for name, values in {"stated": link(50, 150), "unstated": {}}.items():
        pair = Pair(job, SHARED | MIRRORED | values)
        with namespaces.two_hosts("50mbit", 0.15) as hosts, running(pair, hosts) as (run, _):
            pass
        saved, copy = run.parent / "rented/checkpoints", run / "mirrors/rented/checkpoints"
        size = sum(file.stat().st_size for file in saved.glob("step-2/*"))
        seconds = copy.stat().st_mtime - (saved / "step-2/state.json").stat().st_mtime
        print(f"  {name:8} {size / 1e6:.0f} MB in {seconds:.1f} s: {seconds * 50e6 / 8 / size:.2f}")


def long(folder):
    pair = Pair(reference_job(folder, 2), SHARED)
    with namespaces.two_hosts(None, 0.15) as hosts:

        def python(host, script):
            address = namespaces.ADDRESSES["rented"]
            return ["ip", "netns", "exec", hosts[host], sys.executable, "-c", script, address]

        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(python("rented", PLAIN_SENDER), **quiet) as sender:
            sender.stdout.readline()
            plain = float(subprocess.check_output(python("home", PLAIN_RECEIVER)))
        with running(pair, hosts, "--probe") as (run, _):
            pass
    (found,) = json.loads(run.read_text())["links"]
    ours = found["bandwidth"]
    print(f"  {ours / 1e6:.0f} Mbit/s, {ours / plain:.1f} times one connection's {plain / 1e6:.0f}")


def main():
    parts = {part.__name__: part for part in (unstated, changing, steps, whole, mirror, long)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts, metavar="PART")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in parser.parse_args().parts:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
