"""DIR/.nebula/remote.json: what was found on the machines, and what runs on them.

It is all that a later command needs to find the workers again, even without the job.
"""

import json
import secrets
import types
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from nebula import cache
from nebula.errors import InputError
from nebula.remote.ssh import Forward
from nebula.training.folder import TrainingFolder, write_json

_VERSION = 1


@dataclass(frozen=True)
class Place:
    cloud: str
    ssh: str | None  # None for this machine
    ssh_config: str | None
    folder: str | None

    def __str__(self) -> str:
        return f'cloud "{self.cloud}" ({self.ssh or "this machine"})'


@dataclass(frozen=True)
class Hardware:
    """As `neb-run --describe-machine` gives it."""

    name: str
    keys: Mapping[str, str]
    cores: int
    cards: int
    memory_bytes: int
    speed: float | None


@dataclass(frozen=True)
class Machine:
    key: str  # the cloud's public key, which lasts as long as its folder does
    basis: str  # a digest of all that would make its hardware worth finding again
    is_batch: bool  # it is the login node of a Slurm cluster
    hardware: Hardware


@dataclass(frozen=True)
class Route:
    """How the two ends of a link connect."""

    dialer: str
    listener: str
    address: str | None  # None if it leads through SSH
    keys: Sequence[str] = ()  # of the two machines, in the order above
    bandwidth: float = 0  # bit/s
    rtt: float = 0  # seconds


@dataclass(frozen=True)
class Launch:
    """How one cloud's worker is started and linked."""

    place: Place
    key: str
    command: Sequence[str]  # or, with a batch script, the options of sbatch
    batch_script: str | None
    forwards: Sequence[Forward]  # one without a host leads to the node that Slurm chooses
    away_after: float | None
    may_be_away: bool  # see `Cloud.may_be_away`


@dataclass(frozen=True)
class Deployment:
    """A compiled job on its machines."""

    generation: int  # of the run folders. All clouds get new ones whenever the state is dealt out.
    plan_hash: str
    basis: str  # a digest of the job with its figures, its files and the worker
    request: str  # a digest of the job as the user gave it
    overrides: Sequence[str]  # what was added to that
    launches: Sequence[Launch]
    steps: int
    patience: int  # see `Saved.is_last`
    mirror_every: int
    keep_checkpoints: int
    patience_seconds: float
    is_mirrored_here: bool  # the workers themselves send all checkpoints to this machine

    @property
    def run_name(self) -> str:
        return run_name(self.generation)

    @property
    def stamp(self) -> str:
        """A cloud's folder holds this once it has all its files."""
        return cache.digest(asdict(self))

    @property
    def clouds(self) -> list[str]:
        return [launch.place.cloud for launch in self.launches]

    @property
    def may_be_away(self) -> list[str]:
        return [launch.place.cloud for launch in self.launches if launch.may_be_away]


@dataclass
class State:
    run: str = field(default_factory=lambda: f"run-{secrets.token_hex(6)}")
    home: str = ""  # the folder that this was saved in
    home_inode: int = 0
    machines: dict[str, Machine] = field(default_factory=dict)
    routes: Sequence[Route] = ()
    left_out: Sequence[str] = ()  # the clouds that stayed away
    deployment: Deployment | None = None
    copied_generation: int = 0  # the one whose copies are in clouds/
    is_running: bool = False  # the workers were started, and have not been told to stop
    is_home: bool = True  # all have stopped, and their newest checkpoint is here
    is_trained: bool = False  # and it is that of the last step
    saved_step: int = 0  # what was here after the last stop

    @classmethod
    def load(cls, folder: TrainingFolder) -> "State | None":
        if not folder.remote_state.exists():
            return None
        try:
            content = json.loads(folder.remote_state.read_bytes())
            if content.pop("version") == _VERSION:
                return _own(_revive(cls, content), folder)
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise InputError(
            f"{folder.remote_state}: this release's `nebula run` did not write it; to go on from "
            "the checkpoint that is here, choose another --out folder, and add --from with this one"
        )

    def save(self, folder: TrainingFolder) -> None:
        folder.private.mkdir(parents=True, exist_ok=True)
        self.home, self.home_inode = str(folder.path.resolve()), folder.private.stat().st_ino
        write_json(folder.remote_state, {"version": _VERSION, **asdict(self)})

    def route_between(self, ends: Sequence[str]) -> Route | None:
        """The one that was measured between the machines that these clouds now have."""
        keys = {self.machines[end].key for end in ends if end in self.machines}
        return next((route for route in self.routes if set(route.keys) == keys), None)


def _own(state: State, folder: TrainingFolder) -> State:
    """A copy of a run's folder is another run, which goes on from the checkpoint that it holds.

    A folder that was only moved keeps its workers.
    """
    if state.home_inode == folder.private.stat().st_ino:
        return state
    original = TrainingFolder(Path(state.home))
    is_still_there = original.path != folder.path.resolve() and original.remote_state.exists()
    if not (state.is_home or is_still_there):
        return state
    return replace(state, run=State().run, is_running=False, is_home=True)


def run_name(generation: int) -> str:
    return f"run-{generation}"


def _revive(kind: Any, value: Any) -> Any:
    """Undoes `asdict`."""
    if value is None:
        return None
    if isinstance(kind, types.UnionType):
        return _revive(get_args(kind)[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _revive(hints[name], item) for name, item in value.items()})
    if get_origin(kind) in (dict, Mapping):
        return {name: _revive(get_args(kind)[1], item) for name, item in value.items()}
    if get_origin(kind) is Sequence:
        return [_revive(get_args(kind)[0], item) for item in value]
    return value
