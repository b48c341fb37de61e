"""Brings a checkpoint home, into clouds/<cloud>/checkpoints/.

Only the small files that describe each cloud's checkpoints are copied at first. `neb-run` chooses
among those as it would among the real ones, and then the chosen tensors follow.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from nebula import console
from nebula.errors import NebulaError
from nebula.remote import parallel, ssh
from nebula.remote.site import Site
from nebula.remote.state import Deployment
from nebula.training import saved
from nebula.training.folder import TrainingFolder
from nebula.training.saved import Saved, Share

STATE_FILE = "state.json"
_FILES = ("weights.safetensors", "optimizer.safetensors", STATE_FILE)
_BEST_FILE = "best.safetensors"
_HELD = "held"


def at_home(clouds: saved.Clouds, folder: TrainingFolder) -> Saved:
    """Of whichever clouds the copies are, since the job may name others by now."""
    return saved.find(clouds, copies_in(folder))


def copies_in(folder: TrainingFolder) -> list[Path]:
    return sorted(folder.clouds.absolute().glob("*/"))


def agreed_step(sites: Sequence[Site], deployment: Deployment, folder: TrainingFolder) -> int:
    """The step that these clouds could go on from by themselves. No worker may be running."""
    with _outlines(sites, deployment.run_name, folder) as outlines:
        if not all((outline / "run.json").exists() for outline in outlines):
            return 0
        return saved.find(deployment, list(outlines)).step


def bring_home(sites: Sequence[Site], deployment: Deployment, folder: TrainingFolder) -> int:
    """Returns the step that is home. No worker may be running."""
    return _bring(sites, deployment, folder, deployment.run_name)


def copy_home(
    sites: Sequence[Site], deployment: Deployment, folder: TrainingFolder, after: int
) -> int:
    """The same for a step `after` that one, while the workers go on and remove old checkpoints."""
    try:
        parallel.each(lambda site: site.call("hold", deployment.run_name, str(after)), sites)
        return _bring(sites, deployment, folder, _HELD)
    finally:
        with suppress(ssh.Disconnected):
            parallel.each(lambda site: site.call("release"), sites)


def _bring(sites: Sequence[Site], deployment: Deployment, folder: TrainingFolder, run: str) -> int:
    with _outlines(sites, run, folder) as outlines:
        # A copy that proves to be damaged leaves its outline, so the next choice is another.
        while True:
            found = saved.find(deployment, [*copies_in(folder), *outlines])
            far = [it for it in found.shares if any(map(it.path.is_relative_to, outlines))]
            if stranger := next((it for it in far if it.cloud not in deployment.clouds), None):
                raise NebulaError(f"{stranger.path} is of no cloud of this run")
            if all(parallel.each(partial(_fetch, outlines, run, folder), far)):
                break
        # Unless they are ruined, checkpoints that cannot be used just now may be of use later.
        if found.step or any(map(_has_diverged, outlines)):
            for copy in copies_in(folder):
                _prune(copy / "checkpoints", found.step, deployment.keep_checkpoints)
        return found.step


@contextmanager
def _outlines(
    sites: Sequence[Site], run: str, folder: TrainingFolder
) -> Iterator[dict[Path, Site]]:
    """Those of this machine come first."""
    scratch = folder.private.absolute() / "arriving"
    shutil.rmtree(scratch, ignore_errors=True)
    ordered = sorted(sites, key=lambda site: not site.is_here)
    outlines = {scratch / site.cloud / "outline": site for site in ordered}
    try:
        parallel.each(lambda path: outlines[path].download("outline", run, into=path), outlines)
        yield outlines
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _fetch(outlines: dict[Path, Site], run: str, folder: TrainingFolder, share: Share) -> bool:
    """Takes the nearest copy that is sound, which may be a mirror. Returns whether there is one."""
    name, state = share.path.name, (share.path / STATE_FILE).read_bytes()
    arriving = folder.private / "arriving" / share.cloud / "whole"
    for outline, site in outlines.items():
        for file in sorted(outline.rglob(f"{name}/{STATE_FILE}")):
            if file.read_bytes() != state:
                continue
            shutil.rmtree(arriving, ignore_errors=True)
            place = f"{run}/{file.parent.relative_to(outline)}"
            has_best = _BEST_FILE in json.loads(state).get("sha256", ())
            site.fetch(place, (*[_BEST_FILE] * has_best, *_FILES), arriving / "checkpoints" / name)
            if not saved.find_damage(arriving, step_of(share.path)):
                target = folder.run(share.cloud) / "checkpoints" / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.rmtree(target, ignore_errors=True)
                (arriving / "checkpoints" / name).rename(target)
                return True
            console.warn(f'cloud "{site.cloud}": {ssh.printable(place)} is damaged')
            file.write_bytes(b"")
    return False


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _has_diverged(outline: Path) -> bool:
    file = outline / "run.json"
    return file.exists() and bool(json.loads(file.read_bytes()).get("diverged"))


def _prune(store: Path, newest: int, keep: int) -> None:
    held = sorted(store.glob("step-*"), key=step_of)
    usable = [checkpoint for checkpoint in held if step_of(checkpoint) <= newest]
    for checkpoint in set(held) - set(usable[-keep:]):
        # Without this file it no longer counts, however much of the rest a kill leaves.
        (checkpoint / STATE_FILE).unlink(missing_ok=True)
        shutil.rmtree(checkpoint)
