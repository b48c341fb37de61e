"""Gives each cloud its bundle and its weights."""

from collections.abc import Mapping
from pathlib import Path

from nebula import console
from nebula.console import format_bytes
from nebula.inputs import Inputs
from nebula.remote import bundling, parallel, weights
from nebula.remote.delivery import Delivery
from nebula.remote.launching import BUNDLE
from nebula.remote.site import Site
from nebula.remote.state import Deployment, run_name
from nebula.training import compiling
from nebula.training.folder import TrainingFolder

# These are for people and for the compiler.
_NOT_SENT = ("stages.mlir", "stamp", ".gitignore")
# A cloud saves a checkpoint before it removes the last, and each has at least its weights.
_LEAST_SAVED_BYTES_PER_WEIGHT = 2 * 4


def send(
    inputs: Inputs,
    sites: Mapping[str, Site],
    deployment: Deployment,
    folder: TrainingFolder,
    *,
    with_start: bool,
) -> None:
    """The state that the bundles carry goes only `with_start`, since it is for new run folders."""
    step = bundling.start_step(folder) if with_start else 0
    # Most of what a cloud starts from is what it has saved itself.
    earlier = [f"{run_name(it)}/checkpoints/step-{step}" for it in range(deployment.generation)]
    plan = compiling.read_plan(folder)
    plans = {cloud["name"]: cloud for cloud in plan["clouds"]}

    def compare(site: Site) -> Delivery:
        files = _files(folder.bundle(site.cloud).absolute(), with_start)
        delivery = Delivery(site, files, BUNDLE, earlier if step else ())
        saved = _LEAST_SAVED_BYTES_PER_WEIGHT * plans[site.cloud]["trained"]["values"]
        site.check_room(delivery.bytes_to_write + saved * with_start, "its bundle and checkpoints")
        return delivery

    deliveries = parallel.each(compare, sites.values())
    deliver(deliveries)
    weights.provide(inputs, plan, list(sites.values()), folder)
    # With every checkpoint to be kept, so are the earlier run folders.
    only = [deployment.run_name] if deployment.keep_checkpoints else []
    parallel.each(lambda site: site.call("approve", deployment.stamp, *only), sites.values())


def deliver(deliveries: list[Delivery]) -> None:
    sizes = {it.site.cloud: it.bytes_to_send for it in deliveries if it.bytes_to_send}
    amounts = (f'{format_bytes(size)} to cloud "{cloud}"' for cloud, size in sizes.items())
    if not sizes:
        parallel.each(lambda delivery: delivery.make(lambda size: None), deliveries)
        return
    with console.progress(f"Sending {' and '.join(amounts)}", sum(sizes.values())) as advance:
        parallel.each(lambda delivery: delivery.make(advance), deliveries)


def _files(bundle: Path, with_start: bool) -> dict[str, Path]:
    left_out = _NOT_SENT if with_start else (*_NOT_SENT, bundling.START_FOLDER)
    names = sorted(file.relative_to(bundle) for file in bundle.rglob("*") if file.is_file())
    return {f"{BUNDLE}/{name}": bundle / name for name in names if name.parts[0] not in left_out}
