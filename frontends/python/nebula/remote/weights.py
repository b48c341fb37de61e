"""Gives each cloud the weights that its bundle names: from the hub, or else from home."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from nebula import console
from nebula.console import format_bytes
from nebula.errors import NebulaError
from nebula.inputs import Inputs
from nebula.remote import delivery, machines, parallel, ssh
from nebula.remote.launching import BUNDLE, WEIGHTS
from nebula.remote.site import Site
from nebula.remote.state import Place
from nebula.training.compiling import Plan
from nebula.training.folder import TrainingFolder
from nebula.training.workers import last_error


def provide(inputs: Inputs, plan: Plan, sites: Sequence[Site], folder: TrainingFolder) -> None:
    def sources(site: Site) -> list[str]:
        # Home downloads into the hub's own cache, where the export will look too.
        return [f"--weights={it}" for it in inputs.download_share(plan, site.cloud)]

    here = {site.cloud: sources(site) for site in sites if site.is_here}
    failures = parallel.each(lambda site: _fetch(site, here.get(site.cloud, ())), sites)
    # One cloud after the other, since they share home's link, and may share their folder.
    for site, failure in zip(sites, failures, strict=True):
        if not failure:
            continue
        if site.is_here:
            raise NebulaError(f'cloud "{site.cloud}": {failure}')
        if not inputs.has_unpublished_shards():
            console.warn(f"{site.place} cannot fetch its weights, so home sends them: {failure}")
        home = Site(Place(site.cloud, None, None, None), "sending", folder)
        bundle = str(folder.bundle(site.cloud).absolute())
        if failure := _fetch(home, sources(site), bundle, into="."):
            raise NebulaError(f'cannot prepare the weights of cloud "{site.cloud}": {failure}')
        _send(site, home.path)
        shutil.rmtree(home.path.parent)


def _fetch(
    site: Site, options: Sequence[str], bundle: str = BUNDLE, into: str = WEIGHTS
) -> str | None:
    """Returns why it failed, if it did. The cloud then holds no damaged tensor."""
    command = [machines.program(site), bundle, "--fetch", f"--fetch-to={into}", *options]
    said = []
    with site.session("narrate", *command) as session:
        for line in session.output:
            said.append(ssh.printable(line.decode(errors="replace")).strip())
            _, _, news = said[-1].partition(f" {site.cloud}: ")
            if news.startswith(("downloading", "preparing", "waiting")):
                console.say(f'Cloud "{site.cloud}": {news}')
    if said[-1:] == ["0"]:
        return None
    # The rest is advice for those who start `neb-run` themselves.
    return (last_error(said) or "neb-run ended without a message").partition("; ")[0]


def _send(site: Site, tensors: Path) -> None:
    """A tensor's name follows from its contents, so the names tell what is missing."""
    held = {*site.call("names", WEIGHTS).splitlines(), ".lock"}
    files = sorted(file for file in tensors.iterdir() if file.name not in held)
    ranges = {file.name: delivery.Range(str(file), 0, file.stat().st_size) for file in files}
    size = sum(part.size for part in ranges.values())
    site.check_room(size, "its weights")
    description = f'Sending {format_bytes(size)} of weights to cloud "{site.cloud}"'
    with console.progress(description, size) as advance:
        delivery.upload(site, WEIGHTS, ranges, advance)
