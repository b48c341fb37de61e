"""One part of the kit: its commands, its time limit, and the results that it writes as it goes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parent
CONTENTS = json.loads((KIT / "kit.json").read_text())
NEB_RUN = KIT / "bin/neb-run"
OWN_KERNEL = "own kernel, which is slower"


class FailedError(Exception):
    pass


class SkippedError(Exception):
    pass


def require(condition: object, fault: str) -> None:
    if not condition:
        raise FailedError(fault)


@dataclass(frozen=True)
class Run:
    folder: Path

    def each_step(self, key: str) -> list[float]:
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)[key] for line in lines]

    def state(self, step: int, kind: str) -> Path:
        return self.folder / f"checkpoints/step-{step}/{kind}.safetensors"


class Part:
    def __init__(
        self, name: str, out: Path, scratch: Path, seconds: float, torch_device: str
    ) -> None:
        self.file, self.log = out / f"{name}.json", out / f"{name}.log"
        self.scratch, self.torch_device = scratch, torch_device
        self.deadline = time.monotonic() + seconds
        self.results: dict[str, Any] = {}
        self.environment: dict[str, str] = {}
        self.last_said = ""
        self.log.write_text("")
        self.machine = json.loads(self.call(NEB_RUN, "--describe-machine", "cuda"))
        own = int(self.machine["keys"]["arch"][3:])
        usable = [arch for arch in CONTENTS["archs"] if int(arch[3:]) <= own]
        require(usable, f"the kit has no program for sm_{own}; pack it with --arch sm_{own}")
        self.arch = max(usable, key=lambda arch: int(arch[3:]))
        self.record("machine", lambda: self.machine | {"programs": self.arch})
        self.record("cuDNN", self.try_cudnn)

    def try_cudnn(self) -> str:
        """If it does not work, all else goes on with Nebula's own attention."""
        try:
            self.train("llama bf16", 1)
            require(OWN_KERNEL not in self.last_said, self.last_said)
        except FailedError:
            self.environment["NEBULA_ATTENTION"] = "own"
            raise
        return "it agrees with Nebula's own kernel"

    def last_attention(self) -> str:
        return "own" if self.environment or OWN_KERNEL in self.last_said else "cuDNN"

    def record(self, name: str, measure: Callable[[], Any]) -> None:
        """Nothing that goes wrong in `measure` keeps the next one from running."""
        try:
            result = {"outcome": "passed", "found": measure()}
        except SkippedError as reason:
            result = {"outcome": "skipped", "found": str(reason)}
        except FailedError as fault:
            result = {"outcome": "FAILED", "found": str(fault)}
        except Exception:
            result = {"outcome": "FAILED", "found": traceback.format_exc()}
        self.results[name] = result
        self.file.write_text(json.dumps(self.results, indent=2))
        print(f"{result['outcome']:8}{name}: {json.dumps(result['found'])[:300]}", flush=True)

    @contextmanager
    def started(
        self, *command: str | Path, most_seconds: float = 240, **environment: str
    ) -> Iterator[Callable[[], str]]:
        """Gives a function that waits for the command, and returns what it printed. A kernel that
        hangs costs only `most_seconds`."""
        seconds = min(most_seconds, self.deadline - time.monotonic())
        if seconds < 5:
            raise SkippedError("this part has no time left")
        # neb-run finds CUDA's libraries beside the Python on PATH.
        environment["PATH"] = os.pathsep.join([os.environ["PATH"], f"{sys.prefix}/bin"])
        if NEB_RUN in command:
            folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(KIT / "lib")])
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
        process = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | self.environment | environment,
            start_new_session=True,
        )

        def finish() -> str:
            try:
                printed, said = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                printed, said = process.communicate()
                said += f"\nIt was ended after {seconds:.0f} s."
            with self.log.open("a") as log:
                print("==>", *command, f"\n{printed}{said}", file=log)
            require(process.returncode == 0, (printed + said)[-1500:])
            self.last_said = said
            return printed

        try:
            yield finish
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()

    def call(self, *command: str | Path, **environment: Any) -> str:
        with self.started(*command, **environment) as finish:
            return finish()

    def bundle(self, job: str, cloud: str = "home", arch: str = "") -> Path:
        return KIT / "bundles" / (arch or self.arch) / job / cloud

    def new_run(self) -> Run:
        return Run(Path(tempfile.mkdtemp(dir=self.scratch)))

    def command(self, bundle: Path, steps: int, run: Run) -> list[str | Path]:
        model = CONTENTS["jobs"][bundle.parent.name]["model"]
        return [
            NEB_RUN,
            bundle,
            f"--out={run.folder}",
            f"--fetch-to={self.scratch / 'weights'}",
            *([f"--weights={KIT / model}"] if model else []),
            # A checkpoint in between would count as a step's time.
            *(f"--set=train.{key}={steps}" for key in ("steps", "checkpoint_every")),
        ]

    def train(
        self, job: str, steps: int, *options: str, under: Sequence[str] = (), **environment: Any
    ) -> Run:
        run = self.new_run()
        self.call(*under, *self.command(self.bundle(job), steps, run), *options, **environment)
        return run

    def pytorch(self, job: str, steps: int, *options: str) -> dict[str, Any]:
        script = (sys.executable, str(KIT / "peer.py"), job, f"--device={self.torch_device}")
        return json.loads(self.call(*script, f"--steps={steps}", *options).splitlines()[-1])
