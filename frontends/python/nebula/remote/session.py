"""One invocation of `nebula run` or `nebula stop`.

Each turn of the loop in `_Run` starts from what is on the disks, at home and in the clouds. So the
first start, a changed job, a lost machine and a command that was killed all take the same path.
"""

import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from nebula import cache, console
from nebula.errors import InputError, NebulaError, Stopped
from nebula.inputs import Inputs
from nebula.job import Job
from nebula.remote import attendance, bundling, checkpoints, deploying, parallel
from nebula.remote.attendance import Attendance, Note
from nebula.remote.fleet import Fleet
from nebula.remote.site import Site
from nebula.remote.ssh import Disconnected
from nebula.remote.state import Deployment, State
from nebula.remote.supervision import Outcome, Supervision
from nebula.training import compiling, disk, results, staging
from nebula.training.display import Display
from nebula.training.folder import TrainingFolder

_MOST_BREAKS_IN_A_ROW = 10


def run(job: Job, folder: TrainingFolder, ssh_config: Path | None, earlier: Sequence[Path]) -> None:
    """A new run starts from the checkpoint in the `earlier` folders, if there are any."""
    request = cache.digest(job.settings)
    with attendance.attending(folder, request) as attending:
        state = State.load(folder) or State()
        staging.finish(folder)
        bundling.settle_copies(folder, state)
        inputs = _trained_inputs(job, request, state, folder)
        if not inputs:
            fleet = Fleet(job, ssh_config, state, folder)
            inputs = _Run(fleet, state, folder, attending).train(earlier, request)
        _conclude(inputs, state, folder)


def stop(folder: TrainingFolder) -> None:
    if not (folder.remote_state.exists() or Note.read(folder)):
        raise InputError(f"{folder.path}: holds no run of `nebula run`; name its --out folder")
    with attendance.unattended(folder):
        state = State.load(folder)
        if not (state and state.deployment):
            console.say("No cloud had been started.")
            return
        bundling.settle_copies(folder, state)
        if not state.is_home and (missing := _halt(state.deployment, state, folder)):
            raise NebulaError(_describe_stop(state.deployment, state, missing))
        console.say(_describe_stop(state.deployment, state, []))


def _halt(deployment: Deployment, state: State, folder: TrainingFolder) -> list[str]:
    """Returns the clouds that could not be reached."""
    sites = {}
    try:
        for launch in deployment.launches:
            site = Site(launch.place, state.run, folder)
            try:
                site.connect(is_attended=True)
                sites[site.cloud] = site
            except Disconnected as failure:
                console.warn(str(failure))
        supervision = Supervision(sites, state, folder)
        with console.working("Saving the run, and bringing its state home"):
            supervision.halt()
    finally:
        for site in sites.values() if not state.is_running else ():
            site.disconnect()
    supervision.save_history()
    return supervision.unreachable


class _Run:
    def __init__(
        self, fleet: Fleet, state: State, folder: TrainingFolder, attending: Attendance
    ) -> None:
        self._fleet, self._state, self._folder, self._attending = fleet, state, folder, attending

    def train(self, earlier: Sequence[Path], request: str) -> Inputs:
        """Returns once the last step is home."""
        try:
            inputs = self._turn_until_finished(earlier, request)
        except attendance.MadeWay:
            raise
        except BaseException as failure:
            is_cut_short = isinstance(failure, KeyboardInterrupt) and not self._state.is_home
            if self._state.is_running or is_cut_short:
                command = shlex.join(["nebula", "stop", str(self._folder.path)])
                console.say(f"The clouds are left as they are; `{command}` stops them.")
            else:
                self._fleet.disconnect()
            raise
        assert self._state.deployment
        if self._state.is_home and self._state.deployment.keep_checkpoints:
            parallel.each(Site.remove, self._fleet.sites.values())
        self._fleet.disconnect()
        return inputs

    def _turn_until_finished(self, earlier: Sequence[Path], request: str) -> Inputs:
        fleet, state, folder, breaks = self._fleet, self._state, self._folder, 0
        while True:
            self._attending.tell()
            try:
                fleet.assemble()
                if inputs := deploying.running_inputs(fleet, state, folder):
                    console.say("The clouds are running this job already.")
                else:
                    inputs = deploying.deploy(fleet, state, folder, earlier, request)
                breaks = 0
                if self._supervise(inputs):
                    return inputs
            except Disconnected as failure:
                if (breaks := breaks + 1) >= _MOST_BREAKS_IN_A_ROW:
                    raise
                console.warn(f"{failure}. Trying again")
                time.sleep(breaks)

    def _supervise(self, inputs: Inputs) -> bool:
        """Returns whether training has finished, as against needing the machines set up again."""
        state, deployment = self._state, self._state.deployment
        assert deployment
        supervision = Supervision(self._fleet.sites, state, self._folder)
        outcome = self._show(supervision, inputs, deployment)
        if outcome.failure:
            raise outcome.failure
        if outcome.was_stopped:
            raise Stopped(_describe_stop(deployment, state, supervision.unreachable))
        if outcome.away:
            self._fleet.leave_out(outcome.away)
        return state.is_trained

    def _show(self, supervision: Supervision, inputs: Inputs, deployment: Deployment) -> Outcome:
        done = checkpoints.at_home(deployment, self._folder).step
        history = results.open_history(inputs, self._folder, done)
        history.poll()
        if done and not any(watch.copy.step > done for watch in supervision.watches):
            console.say(f"Going on after step {done}.")
        with Display(deployment.steps, history.steps) as display:

            def follow() -> None:
                words = {watch.cloud: watch.word for watch in supervision.watches}
                steps, evaluations = history.poll(absent=supervision.silent_senders)
                with disk.skipped_if_full():
                    history.save()
                display.show_steps(steps)
                display.show_evaluations(evaluations)
                self._attending.tell(deployment.steps, words)

            outcome = supervision.train(follow, self._fleet.can_leave)
        history.poll(absent=deployment.may_be_away)
        with disk.skipped_if_full():
            history.save()
        return outcome


def _trained_inputs(job: Job, request: str, state: State, folder: TrainingFolder) -> Inputs | None:
    """If all of this job's steps are home, the machines are not needed, and may be gone."""
    deployment, record = state.deployment, folder.record()
    if not (deployment and record and state.is_trained and deployment.request == request):
        return None
    inputs = bundling.inputs_of(job.overridden(deployment.overrides), folder)
    is_here = folder.summary.exists() or checkpoints.at_home(job, folder).is_last(
        deployment.steps, deployment.patience
    )
    return inputs if is_here and inputs.digest() == record.inputs else None


def _conclude(inputs: Inputs, state: State, folder: TrainingFolder) -> None:
    assert state.deployment
    plan = compiling.read_plan(folder)
    done = checkpoints.at_home(state.deployment, folder).step
    if summary := results.finished_summary(inputs.job, folder, plan, done):
        console.say(f"{folder.path} already holds all {summary['steps']} steps of this job.")
        results.report(folder, summary)
        return
    history = results.open_history(inputs, folder, done)
    history.poll(absent=state.deployment.clouds)
    results.report(folder, results.conclude(inputs, folder, plan, history))
    if release := _describe_release(state.deployment):
        console.say(f"All results are home. {release}")


def _describe_stop(deployment: Deployment, state: State, missing: Sequence[str]) -> str:
    step = state.saved_step
    saved = f"with step {step} of {deployment.steps} saved" if step else "before any step was saved"
    if missing:
        names = " and ".join(f'"{cloud}"' for cloud in missing)
        return (
            f"Stopped {saved} at home, but {names} could not be reached, and may still be running "
            "or hold later steps. `nebula stop` tries again, and `nebula run` resumes."
        )
    parts = [f"Stopped {saved}, and all state is home.", _describe_release(deployment)]
    return " ".join([*filter(None, parts), "The same `nebula run` resumes."])


def _describe_release(deployment: Deployment) -> str:
    names = dict.fromkeys(it.place.ssh for it in deployment.launches if it.place.ssh)
    return f"The machines can be released: {', '.join(names)}." if names else ""
