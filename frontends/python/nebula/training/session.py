"""One invocation of `nebula train`: compile, run the clouds, export."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from nebula import console
from nebula.console import format_duration
from nebula.errors import InputError, Stopped
from nebula.inputs import Inputs
from nebula.job import Job, Link
from nebula.training import compiling, disk, results, saved, supervision, workers
from nebula.training.compiling import Plan
from nebula.training.display import Display
from nebula.training.folder import TrainingFolder
from nebula.training.history import History
from nebula.training.records import Record


def train(job: Job, folder: TrainingFolder, earlier: Sequence[Path] = ()) -> None:
    """A new run starts from the checkpoint in the `earlier` folders, if there are any."""
    with folder.locked():
        if folder.remote_state.exists():
            raise InputError(
                f"{folder.path} holds a run of `nebula run`; go on with that command, or choose "
                f"another --out folder and add --from {shlex.quote(str(folder.path))}"
            )
        inputs, plan = compiling.compile_job(job, folder, earlier)
        found = saved.find(job, folder.runs())
        if summary := results.finished_summary(job, folder, plan, found.step):
            console.say(f"{folder.path} already holds all {summary['steps']} steps of this job.")
        else:
            _check_none_lost(folder, plan, found.has_work)
            summary = _train_and_export(inputs, folder, plan, found.step)
        results.report(folder, summary)


def _check_none_lost(folder: TrainingFolder, plan: Plan, has_work: bool) -> None:
    """A cloud that finds its folder empty cannot tell that it has trained before. We can."""
    if folder.has_lost_all_runs():
        lost = [folder.clouds]
    elif has_work and folder.metrics.exists():
        unmirrored = [folder.run(it["name"]) for it in plan["clouds"] if not it["mirror_to"]]
        lost = sorted(set(unmirrored) - set(folder.runs()))
    else:
        lost = []
    if places := " and ".join(map(str, lost)):
        raise InputError(
            f"{folder.path} has trained, but checkpoints are gone from {places}; put them back, "
            "or choose another --out folder to start afresh"
        )


def _train_and_export(inputs: Inputs, folder: TrainingFolder, plan: Plan, done: int) -> Record:
    job, steps = inputs.job, plan["steps"]
    history = results.open_history(inputs, folder, done)
    _announce(job, plan, done)
    folder.summary.unlink(missing_ok=True)

    if not _run_clouds(job, folder, history, steps, done):
        step = saved.find(job, folder.runs()).step
        state = f"with step {step} of {steps} saved" if step else "before any step was saved"
        raise Stopped(f"Stopped {state}. The same command resumes.")

    return results.conclude(inputs, folder, plan, history)


def _announce(job: Job, plan: Plan, done: int) -> None:
    console.say(plan["summary"].rstrip())
    if job.links:
        console.say(f"All {len(job.clouds)} clouds run on this machine, over loopback.")
    for link in job.links:
        console.say(f"The link between {' and '.join(link.between)} is {_slowing(link)}.")
    if done:
        console.say(f"Resuming after step {done}.")


def _slowing(link: Link) -> str:
    limits = []
    if link.bandwidth:
        limits.append(f"{console.format_bandwidth(link.bandwidth)} each way")
    if link.rtt:
        limits.append(f"a round trip of {format_duration(link.rtt)}")
    return f"slowed to {' and '.join(limits)}" if limits else "not slowed"


def _run_clouds(job: Job, folder: TrainingFolder, history: History, steps: int, done: int) -> bool:
    """Returns whether training finished."""
    history.poll()
    with Display(steps, [line for line in history.steps if line["step"] <= done]) as display:

        def follow() -> None:
            new_steps, new_evaluations = history.poll()
            with disk.skipped_if_full():
                history.save()
            display.show_steps(new_steps)
            display.show_evaluations(new_evaluations)

        with workers.on_loopback(job, folder) as running:
            return supervision.supervise(running, follow)
