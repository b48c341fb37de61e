"""Takes a run from whatever it was doing to a job whose files are all on its machines."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nebula import cache, console
from nebula.errors import InputError, from_status
from nebula.inputs import Inputs
from nebula.remote import bundling, checkpoints, figures, launching, machines, parallel, sending
from nebula.remote.fleet import Fleet
from nebula.remote.site import Site
from nebula.remote.ssh import Disconnected
from nebula.remote.state import Deployment, State
from nebula.remote.supervision import Supervision
from nebula.remote.wiring import Wiring
from nebula.training import results
from nebula.training.folder import TrainingFolder, write_json
from nebula.training.history import History


def running_inputs(fleet: Fleet, state: State, folder: TrainingFolder) -> Inputs | None:
    """Those of the job, if it is the very one that the machines are running."""
    deployment, added = state.deployment, figures.overrides(fleet.job, state)
    if not (deployment and state.is_running and added is not None):
        return None
    inputs = bundling.inputs_of(fleet.job.overridden(added), folder)
    record = folder.record()
    is_same = record and record.inputs == inputs.digest()
    return inputs if is_same and deployment.basis == _basis(inputs, fleet.sites, state) else None


def deploy(
    fleet: Fleet, state: State, folder: TrainingFolder, earlier: Sequence[Path], request: str
) -> Inputs:
    """Afterwards each cloud needs only to be started."""
    for failure in fleet.offline.values():
        raise from_status(failure.status, str(failure))
    before, sites = state.deployment, fleet.sites
    if before and not state.is_home:
        # A mistake in the job is not to stop a run that is going well.
        fleet.check(fleet.job)
        _halt(fleet, before, state, folder)
    parallel.each(lambda site: site.call("discard"), sites.values())
    plan_in_place = _plan_in_place(sites, before, state, folder) if before else None

    wiring = Wiring(fleet.job, sites, state)
    state.routes = wiring.find_routes()
    state.save(folder)
    added = figures.overrides(fleet.job, state) or []
    with figures.blaming_the_job(fleet.job, added):
        job = fleet.job.overridden(added)
        plan = bundling.update(job, folder, earlier, plan_in_place)
    inputs = bundling.inputs_of(job, folder)
    moves = plan["plan_hash"] != plan_in_place
    if before and moves:
        _complete_history(inputs, before, folder)

    generation = (before.generation if before else 0) + moves
    settings = job.settings["train"]
    state.deployment = Deployment(
        generation=generation,
        plan_hash=plan["plan_hash"],
        basis=_basis(inputs, sites, state),
        request=request,
        overrides=[*fleet.omissions, *added],
        launches=launching.describe(job, sites, state, wiring.lay(state.routes), generation),
        steps=plan["steps"],
        patience=job.train.patience,
        mirror_every=settings["mirror_every"],
        keep_checkpoints=settings["keep_checkpoints"],
        patience_seconds=job.patience_seconds,
        is_mirrored_here=figures.mirror_keepers(job) is not None,
    )
    state.is_home, state.is_trained = True, False
    state.save(folder)
    bundling.settle_copies(folder, state)
    folder.summary.unlink(missing_ok=True)
    folder.log("").parent.mkdir(exist_ok=True)
    write_json(folder.log("").with_name("measured.json"), figures.as_measured(job))

    console.say(plan["summary"].rstrip())
    sending.send(inputs, sites, state.deployment, folder, with_start=moves)
    state.is_running, state.is_home = True, False
    state.save(folder)
    if before:
        _release_dropped(fleet, before, state)
    return inputs


def _release_dropped(fleet: Fleet, before: Deployment, state: State) -> None:
    in_use = {site.place.ssh for site in fleet.sites.values()}
    for launch in before.launches:
        place = launch.place
        if not place.ssh or place.cloud in fleet.left_out:
            continue
        # Another name may lead to the same folder, which then has the same key.
        if place.cloud in fleet.sites and (
            fleet.sites[place.cloud].place == place or state.machines[place.cloud].key == launch.key
        ):
            continue
        if before.keep_checkpoints:
            site = fleet.site_at(place)
            with suppress(Disconnected):
                site.connect()
                site.remove()
        if place.ssh not in in_use:
            console.say(f"The run no longer needs {place.ssh}, which can be released.")


def _basis(inputs: Inputs, sites: Mapping[str, Site], state: State) -> str:
    workers = [[machines.program(it), state.machines[name].is_batch] for name, it in sites.items()]
    return cache.digest([inputs.digest(), workers])


def _halt(fleet: Fleet, before: Deployment, state: State, folder: TrainingFolder) -> None:
    """A cloud is sought where the job now says if its folder is there, and else where it was."""
    sites = {}
    for launch in before.launches:
        name = launch.place.cloud
        if name in fleet.sites and state.machines[name].key == launch.key:
            sites[name] = fleet.sites[name]
        elif name not in fleet.left_out:
            sites[name] = fleet.site_at(launch.place)
    supervision = Supervision(sites, state, folder)
    with console.working("Saving the run, and bringing its state home"):
        supervision.halt()
    supervision.save_history()
    for launch in before.launches:
        name = launch.place.cloud
        if name in supervision.unreachable and name not in fleet.left_out:
            console.warn(
                f"{launch.place} cannot be reached, so the run goes on from step "
                f"{state.saved_step}, which is the last that is home"
            )


def _plan_in_place(
    sites: Mapping[str, Site], before: Deployment, state: State, folder: TrainingFolder
) -> str | None:
    """The plan under which the clouds could go on in the run folders that they have."""
    same = [sites[cloud] for cloud in before.clouds if cloud in sites]
    step = checkpoints.at_home(before, folder).step
    if step < state.saved_step:
        step = checkpoints.bring_home(same, before, folder)
    if step < state.saved_step:
        raise InputError(
            f"{folder.path} had saved step {state.saved_step}, but its checkpoints are gone from "
            f"{folder.clouds} and from the machines; put them back, or choose another --out folder"
        )
    can_stay = step and list(sites) == before.clouds
    return (
        before.plan_hash
        if can_stay and checkpoints.agreed_step(same, before, folder) >= step
        else None
    )


def _complete_history(inputs: Inputs, before: Deployment, folder: TrainingFolder) -> None:
    """The next run folders start empty, so this is the last chance for what is in these."""
    job, step = inputs.job, bundling.start_step(folder)
    if not step:
        return
    if job.is_data_parallel and before.clouds != [cloud.name for cloud in job.clouds]:
        history = History(folder, before.clouds, None, {}, step)  # It lacks some cloud's data.
    else:
        history = results.open_history(inputs, folder, step, before.clouds)
    history.poll(absent=before.clouds)
    history.save()
