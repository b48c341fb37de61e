"""Measure each cloud's speed and memory, and each link's bandwidth and round trip.

Name the file as `measured` under [plan] in the job, and the planner uses these figures.

Without --cloud, every cloud is a process on this machine and links are slowed as the job states,
as under `nebula train`. To measure real clouds, compile the job and run this at the same time in
each of them, with that cloud's name; a machine that has only neb-run takes
`neb-run DIR/<cloud> --probe FILE`. Every cloud ends up with the same file.

examples:
  nebula probe job.toml --out measured.json
  nebula probe job.toml --cloud home --bundles bundles --out measured.json
"""

import argparse
import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from nebula import commands, console, processes, tools
from nebula.errors import InputError, from_status
from nebula.job import Job

_PASSED_ON = {
    "listen": ("HOST:PORT", "take connections here, and not at the job's address"),
    "peer": ("NAME=HOST:PORT", "dial this cloud here (repeatable)"),
    "key": ("FILE", "this cloud's private key, if its bundle holds none"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    commands.add_data_argument(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="for the figures")
    parser.add_argument(
        "--seconds",
        type=float,
        metavar="S",
        help="how long to load each device, and each direction of each link (default: 2)",
    )
    real = parser.add_argument_group("one real cloud")
    real.add_argument("--cloud", metavar="NAME", help="be only this cloud, on the real network")
    real.add_argument("--bundles", type=Path, metavar="DIR", help="from `nebula compile`")
    for name, (form, purpose) in _PASSED_ON.items():
        real.add_argument(f"--{name}", action="append", default=[], metavar=form, help=purpose)


def run(arguments: argparse.Namespace) -> None:
    out: Path = arguments.out
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out {out}: name a file in a folder that exists")
    network = [f"--{name}={value}" for name in _PASSED_ON for value in getattr(arguments, name)]
    if bool(arguments.cloud) != bool(arguments.bundles) or (network and not arguments.cloud):
        raise InputError(
            "to probe one real cloud, give both --cloud NAME and --bundles DIR, the folder from "
            "`nebula compile`; to probe on this machine, give neither"
        )
    options = [] if arguments.seconds is None else [f"--probe-seconds={arguments.seconds}"]
    if arguments.cloud:
        program = tools.find("neb-run")
        bundle = (arguments.bundles / arguments.cloud).absolute()
        os.execv(program, [program, bundle, f"--probe={out}", *options, *network])

    from nebula.inputs import Inputs

    # The job may already name the file that is yet to be written.
    arguments.overrides.append("plan.measured=")
    job = commands.load_job(arguments)
    with tempfile.TemporaryDirectory(prefix="nebula-probe-") as scratch:
        with console.working("Compiling"):
            Inputs(job, arguments.data).compile(f"--out={scratch}", "--rehearsal")
        console.say("Measuring on this machine, over loopback, with links slowed as the job states")
        _probe_all(job, Path(scratch), out, options)
    console.say(f"To plan with these figures, name {out} as `measured` under [plan] in the job.")


def _probe_all(job: Job, bundles: Path, out: Path, options: list[str]) -> None:
    """The first cloud speaks for all, and writes `out`."""
    with ExitStack() as stack:
        names = [cloud.name for cloud in job.clouds]
        ports = {n: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for n in names}
        running = []
        for name, port in ports.items():
            file = out if name == names[0] else bundles / f"{name}.json"
            command = [str(tools.find("neb-run")), str(bundles / name)]
            command += [f"--probe={file}", "--slow-links"]
            command += [f"--listen-fd={port.fileno()}", *options]
            for first, second in (link.between for link in job.links):
                if first == name:
                    command.append(f"--peer={second}=127.0.0.1:{ports[second].getsockname()[1]}")
            process = subprocess.Popen(
                command,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                pass_fds=[port.fileno()],
                preexec_fn=partial(processes.die_with, os.getpid()),
            )
            running.append(stack.enter_context(process))
            stack.callback(process.kill)
        _await(running)


def _await(running: Sequence[subprocess.Popen[str]]) -> None:
    """A cloud that fails before it connects would leave the others waiting."""
    with ThreadPoolExecutor(len(running)) as pool:
        logs = {pool.submit(process.communicate): process for process in running}
        try:
            for log in as_completed(logs):
                if status := logs[log].returncode:
                    cause = log.result()[1].rpartition("error: ")[2].strip()
                    raise from_status(status, cause or f"neb-run ended with status {status}")
        finally:
            for process in running:
                process.kill()
    for line in next(iter(logs)).result()[1].splitlines():
        console.say(line.partition(": ")[2])
