"""Makes a cloud's machine ready, and finds out what it has, so that faults show early."""

import json
import platform
import shutil
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from nebula import cache, console, tools
from nebula.console import format_bytes
from nebula.errors import InputError, NebulaError
from nebula.job import Cloud, Job
from nebula.remote import figures, ssh, worker_folder
from nebula.remote.site import Site
from nebula.remote.state import Hardware, Machine, Place
from nebula.training import batch_script, mpirun

KEY_FILE = "key.pem"


def place_of(job: Job, cloud: Cloud, ssh_config: Path | None) -> Place:
    if cloud.ssh:
        # A login starts in the home folder.
        folder = cloud.folder and ("." if cloud.folder == "~" else cloud.folder.removeprefix("~/"))
        return Place(cloud.name, cloud.ssh, str(ssh_config) if ssh_config else None, folder)
    folder = cloud.folder and str(job.path.absolute().parent / Path(cloud.folder).expanduser())
    return Place(cloud.name, None, None, folder)


def program(site: Site) -> str:
    """The path of `neb-run`, from the cloud's folder."""
    if site.is_here:
        return str(tools.find("neb-run").absolute())
    return f"../../workers/{worker_folder.installed().name}/bin/neb-run"


def neb_run(site: Site, *arguments: str) -> str:
    return site.call("execute", program(site), *arguments)


def launcher(site: Site, cloud: Cloud) -> list[str]:
    """What comes before the worker's command on a machine without Slurm."""

    def look_up(name: str) -> tuple[str, str] | None:
        path, _, version = site.call("version", name).partition("\n")
        return (path, version.strip()) if path else None

    return mpirun.command(cloud, look_up) if cloud.ranks > 1 else []


def sbatch_options(cloud: Cloud) -> Sequence[str]:
    return () if cloud.slurm is None or isinstance(cloud.slurm, bool) else cloud.slurm


def inspect(job: Job, cloud: Cloud, site: Site, known: Machine | None) -> Machine:
    """The hardware of a machine that is `known` is not found again, as a worker may be using it."""
    worker = None if site.is_here else worker_folder.installed()
    lines = site.call("look", worker.name if worker else "none").splitlines()
    facts = {name: value for name, _, value in (line.partition(" ") for line in lines)}
    _check(job, cloud, site, facts)
    if worker and "worker" not in facts:
        _install(worker, site)

    key = neb_run(site, f"--keygen={KEY_FILE}").strip()
    if cloud.public_key not in (None, key):
        raise job.error(
            _key(job, cloud, "public_key"),
            f'`nebula run` makes the key of cloud "{cloud.name}" on its machine; remove public_key',
        )
    is_found = bool(worker) and cloud.slurm is None and "slurm" in facts
    is_batch = is_found or cloud.slurm not in (None, False)
    if not is_batch:
        launcher(site, cloud)
    # Another login node may answer next time, and it is not where the job runs.
    setting = [sbatch_options(cloud), cloud.threads] if is_batch else facts["boot"]
    basis = cache.digest([key, cloud.stated_device, setting])
    if known and known.basis == basis:
        return known
    hardware = figures.steady_hardware(site.place, _find_hardware(job, cloud, site, is_batch))
    console.say(f"Found on {site.place}: {_describe(hardware, cloud, is_batch)}.")
    return Machine(key, basis, is_batch, hardware)


def _key(job: Job, cloud: Cloud, name: str) -> str:
    return f"cloud.{job.clouds.index(cloud)}.{name}"


def _check(job: Job, cloud: Cloud, site: Site, facts: dict[str, str]) -> None:
    ours = f"{platform.system()} {platform.machine()}"
    if facts["system"] != ours:
        raise job.error(
            _key(job, cloud, "ssh"),
            f"{site.place} runs {ssh.printable(facts['system'])}, and this installation's worker "
            f"needs {ours}; choose such a machine",
        )
    if "lacks" in facts:
        raise NebulaError(f"{site.place} lacks the command {facts['lacks']!a}; install it")
    if cloud.slurm not in (None, False) and "sbatch" not in facts:
        raise job.error(
            _key(job, cloud, "slurm"),
            f"{site.place} has no sbatch on its PATH; name the cluster's login node as ssh, and "
            "load Slurm in your shell's start-up file there",
        )


def _install(worker: worker_folder.Worker, site: Site) -> None:
    site.check_room(worker.size, "the worker")
    archive = worker.archive()
    console.say(f"Sending the worker ({format_bytes(archive.stat().st_size)}) to {site.place}")
    with site.session("install", worker.name) as session, archive.open("rb") as content:
        shutil.copyfileobj(content, session.input)


def _find_hardware(job: Job, cloud: Cloud, site: Site, is_batch: bool) -> Hardware:
    question = "--describe-machine" + (f"={cloud.stated_device}" if cloud.stated_device else "")
    try:
        if is_batch:
            console.say(f"Waiting for a node of {site.place}, to see what it has")
            script = batch_script.write(
                replace(cloud, devices=1, replicas=1), [program(site), question]
            )
            answer = site.call("on_a_node", *sbatch_options(cloud), text=script)
        else:
            answer = neb_run(site, question)
    except ssh.Disconnected:
        raise
    except NebulaError as failure:
        keys = (_key(job, cloud, name) for name in ["slurm"] * is_batch + ["device"])
        raise _placed(job, next((k for k in keys if k in job.locations), None), failure) from None
    # A cluster's prolog may print first.
    found, _ = json.JSONDecoder().raw_decode(answer, answer.index('{\n  "version"'))
    for note in found["notes"]:
        console.warn(f'cloud "{cloud.name}": {ssh.printable(note)}')
    return Hardware(**{field.name: found[field.name] for field in fields(Hardware)})


def _placed(job: Job, key: str | None, failure: NebulaError) -> NebulaError:
    """What the job asked for and the machine lacks is the job's fault."""
    return InputError(f"{job.locations[key]}: {failure}") if key else failure


def _describe(hardware: Hardware, cloud: Cloud, is_batch: bool) -> str:
    name, memory = ssh.printable(hardware.name), format_bytes(hardware.memory_bytes)
    if hardware.cards:
        text = f"{hardware.cards} \N{MULTIPLICATION SIGN} {name} with {memory} free"
        if hardware.cards > cloud.ranks and not is_batch:
            text += f", of which the job's devices and replicas use {cloud.ranks}"
    else:
        text = f"{name}, {hardware.cores} core{'s' * (hardware.cores > 1)} and {memory} free"
    return f"{text}, under Slurm" if is_batch else text
