"""Finding the stored runs that a command might continue, before its data or its model is opened."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import Config
from dtrain.config.recipes import read_toml
from dtrain.distributed.state_transfer import broadcast_state
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs import checkpoint, migrate, provenance, run_files, settings
from dtrain.runs.checkpoint import State
from dtrain.runs.header import header_of

DEFAULT_ROOT = Path("runs")
_DEFAULT_NAME = re.compile(r".*-[0-9a-f]{10}")  # and so not NAME.old-1, which `--fresh` has moved aside


class StoredRun(NamedTuple):
    folder: Path
    header: State  # its newest checkpoint, without the tensors
    rank: int  # one whose disk has that checkpoint
    has_ended: bool  # whether it has come to the end of the length that it had
    is_restarting: bool  # whether this start is a launcher's automatic restart of that run

    def read_weights(self, world: World) -> State | None:
        """Every rank must call this. It returns the weights and the behaviour in the newest whole checkpoint."""
        state = checkpoint.read_newest(self.folder) if world.rank == self.rank else None
        if not world.any(state is not None):
            return None
        wanted = state and {key: state[key] for key in ("model", "own_modules", "behaviour", "trial_losses")}
        return broadcast_state(wanted, self.rank, world)


def find_stored_runs(
    command: Config, world: World, start: dict[str, Any] | None = None, places: Sequence[Path] | None = None
) -> list[StoredRun]:
    """Every rank must call this. It returns the run in `--out`, or else those that may have the command's settings.

    They are sought in the folders `places`, or by default in `runs/`. Each node looks, as disks need not be shared.
    `start` is this start's description, if it is one.
    """
    found = []
    if world.local_rank == 0:
        if places is None:
            places = [folder for folder in DEFAULT_ROOT.glob("*") if _DEFAULT_NAME.fullmatch(folder.name)]
        for folder in [Path(command.out).expanduser()] if command.out else places:
            summary = run_files.read_summary(folder)
            starts = run_files.events_of_run(folder, "start")
            state = checkpoint.peek(folder) if command.out or _may_match(command, folder, starts) else None
            if state:
                header = migrate.completed_header(header_of(state), folder, starts)
                has_ended = summary.get("status") == "finished" and summary.get("step") == state["step"]
                is_restarting = start is not None and provenance.is_automatic_restart(start, starts)
                found.append(StoredRun(folder, header, world.rank, has_ended, is_restarting))
    newest: dict[Path, StoredRun] = {}
    everyones = [run for of_rank in world.gather(found) for run in of_rank]
    restarting = {run.folder for run in everyones if run.is_restarting}
    for run in sorted(everyones, key=lambda run: (run.header["step"], -run.rank)):
        newest[run.folder] = run._replace(is_restarting=run.folder in restarting)
    return world.broadcast([newest[folder] for folder in sorted(newest)])


def _may_match(command: Config, folder: Path, starts: list[dict[str, Any]]) -> bool:
    """A quick sieve, which spares opening the checkpoints of hundreds of runs."""
    stored: dict[str, Any] = {}
    with suppress(UserError):  # a crash may have lost or emptied the file
        stored = read_toml(folder / "config.toml")
    numbers = [name for name in settings.FIXED if type(getattr(command, name)) in (int, float)]
    unequal = {name for name in numbers if name in stored and stored[name] != getattr(command, name)}
    key = settings.command_key(command.given, command.recipe)
    may_be_its_command = not starts or starts[0].get("command_key", key) == key
    return not unequal or (may_be_its_command and unequal.isdisjoint(command.given))
