"""How a run of `nebula run` is going, from its folder and, if nothing watches it, its machines."""

import statistics
import time
from contextlib import suppress
from typing import Any

from nebula.console import format_duration
from nebula.errors import InputError, NebulaError, Status
from nebula.remote import checkpoints, parallel
from nebula.remote.attendance import Note
from nebula.remote.copies import Copy
from nebula.remote.site import Site
from nebula.remote.ssh import Disconnected
from nebula.remote.state import Deployment, State
from nebula.report import diagnosis, runs
from nebula.training import records
from nebula.training.display import STEPS_AVERAGED
from nebula.training.folder import InUse, TrainingFolder
from nebula.training.history import History


def find(folder: TrainingFolder) -> dict[str, Any]:
    """In the form of `nebula status --json`."""
    state, note = State.load(folder), Note.read(folder)
    is_watched = bool(note and note.is_alive)
    if not (state or is_watched):
        raise InputError(f"{folder.path}: holds no run of `nebula run`; name its --out folder")
    state = state or State()
    deployment = state.deployment
    words = dict(note.clouds) if note and is_watched else {}
    if deployment and not is_watched and not state.is_home and not state.is_trained:
        words = dict.fromkeys(deployment.clouds, "unknown")
        with suppress(InUse), folder.locked():
            words = _ask_machines(deployment, state, folder)

    launches = deployment.launches if deployment else ()
    idle = "starting" if is_watched else "finished" if state.is_trained else "stopped"
    clouds = [
        {"name": it.place.cloud, "ssh": it.place.ssh, "state": words.get(it.place.cloud, idle)}
        for it in launches
        if it.place.cloud not in state.left_out
    ]
    clouds += [{"name": name, "ssh": None, "state": "left out"} for name in state.left_out]
    has_failed = note and note.status in (Status.FAILURE, Status.BAD_INPUT)
    # A job that is refused leaves the run as it was.
    is_broken = bool(
        note and has_failed and (note.status == Status.FAILURE or not state.saved_step)
    )
    return {
        "state": _overall(state, folder, words, is_watched, is_broken),
        "is_watched": is_watched,
        "error": note.message if note and has_failed else None,
        **_progress(folder, deployment),
        "clouds": clouds,
        **_limit(folder),
        "mirror": deployment and _mirror(deployment, folder),
    }


def describe(status: dict[str, Any]) -> str:
    rows = [("State", status["state"])]
    if status["state"] in ("training", "waiting", "trained") and not status["is_watched"]:
        rows[0] = ("State", f"{status['state']}, but nothing watches it; repeat `nebula run`")
    if status["error"]:
        rows.append(("Last error", status["error"]))
    if status["steps"]:
        parts = [f"{status['step']} of {status['steps']}"]
        parts += [f"loss {status['loss']:.4f}"] if status["loss"] is not None else []
        if seconds := status["seconds_per_step"]:
            parts.append(f"{format_duration(seconds)} a step")
        if seconds := status["seconds_left"]:
            parts.append(f"{format_duration(max(1, round(seconds)))} left")
        rows.append(("Step", ", ".join(parts)))
    for cloud in status["clouds"]:
        place = "" if cloud["state"] == "left out" else f" on {cloud['ssh'] or 'this machine'}"
        rows.append((f"Cloud {cloud['name']}", cloud["state"] + place))
    if status["limit"]:
        rows.append(("Limit", status["limit"]))
    mirror = status["mirror"]
    age = mirror and format_duration(max(1, round(mirror["age_seconds"])))
    rows.append(("Mirror", f"step {mirror['step']} came home {age} ago" if mirror else "none yet"))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {text}" for name, text in rows)


def _ask_machines(deployment: Deployment, state: State, folder: TrainingFolder) -> dict[str, str]:
    def ask(site: Site) -> str:
        has_logged_in = False
        try:
            has_logged_in = site.connect()
            copy = Copy(site, deployment, folder)
            with copy.watching() as session:
                return copy.update(session).word
        except Disconnected:
            return "unreachable"
        finally:
            if has_logged_in:
                site.disconnect()

    sites = [Site(launch.place, state.run, folder) for launch in deployment.launches]
    words = dict(zip(deployment.clouds, parallel.each(ask, sites), strict=True))
    step = checkpoints.at_home(deployment, folder).step
    history = History(folder, deployment.clouds, None, {}, step)
    history.poll(absent=deployment.may_be_away)
    history.save()
    return words


def _overall(
    state: State, folder: TrainingFolder, words: dict[str, str], is_watched: bool, has_failed: bool
) -> str:
    if state.is_trained:
        return "finished" if folder.summary.exists() else "trained"
    if is_watched and not words:
        return "starting"
    if not state.is_running:
        is_stopping = is_watched or not {"running", "unknown"}.isdisjoint(words.values())
        return "stopping" if is_stopping else "failed" if has_failed else "stopped"
    if set(words.values()) == {"finished"}:
        return "trained"
    return "training" if set(words.values()) <= {"running", "finished", "unknown"} else "waiting"


def _progress(folder: TrainingFolder, deployment: Deployment | None) -> dict[str, Any]:
    recent = records.read(folder.metrics)[-STEPS_AVERAGED:]
    losses = [line["loss"] for line in recent if line["loss"] is not None]
    step, steps = recent[-1]["step"] if recent else 0, deployment and deployment.steps
    seconds = statistics.median(line["seconds"] for line in recent) if recent else None
    return {
        "step": step,
        "steps": steps,
        "loss": statistics.fmean(losses) if losses else None,
        "seconds_per_step": seconds,
        "seconds_left": seconds * max(0, steps - step) if seconds and steps else None,
    }


def _limit(folder: TrainingFolder) -> dict[str, str | None]:
    try:
        (run,) = runs.load([folder.path], [])
    except NebulaError:  # It has yet to take a step.
        return {"limit": None, "advice": None}
    found = diagnosis.diagnose(run)
    return {"limit": found.limit, "advice": found.advice}


def _mirror(deployment: Deployment, folder: TrainingFolder) -> dict[str, float] | None:
    found = checkpoints.at_home(deployment, folder)
    # The run may be replacing it just now.
    with suppress(FileNotFoundError, ValueError):
        arrival = max((it.path / checkpoints.STATE_FILE).stat().st_mtime for it in found.shares)
        return {"step": found.step, "age_seconds": max(0, time.time() - arrival)}
    return None
