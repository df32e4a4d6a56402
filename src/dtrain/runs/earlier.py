"""Finding the stored runs that a command might continue, before its data or its model is opened."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import Config
from dtrain.config.recipes import read_toml
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs import checkpoint, provenance, run_files
from dtrain.runs.checkpoint import State
from dtrain.runs.header import format_of, header_of
from dtrain.runs.identity import LENGTH, fixed_settings
from dtrain.runtime import user_code

DEFAULT_ROOT = Path("runs")
_DEFAULT_NAME = re.compile(r".*-[0-9a-f]{10}")  # and so not NAME.old-1, which `--fresh` has moved aside
# A stored config holds these in another form than the user gave them.
_REWRITTEN_WHEN_STORED = {
    "mean",
    "std",
    "model_args",
    "num_classes",
    "pretrained",
    "resume_from",
    "teacher",
    "teacher_classes",
}


class EarlierRun(NamedTuple):
    folder: Path
    header: State  # its newest checkpoint, without the tensors
    summary: dict[str, Any]  # without `starts`, which is long in a large job
    is_restarting: bool  # whether this start is a launcher's automatic restart of that run

    @property
    def format(self) -> int:
        return format_of(self.header)


def find_earlier_runs(
    config: Config, world: World, places: Sequence[Path] | None = None, start: dict[str, Any] | None = None
) -> list[EarlierRun]:
    """Every rank must call this. It returns the run in `--out`, or else those with these settings.

    They are sought in the folders `places`, or by default in `runs/`. Each node looks, as disks need not be shared.
    `start` is this start's description, if it is one.
    """
    found = []
    if world.local_rank == 0:
        folders = [Path(config.out).expanduser()] if config.out else _with_these_settings(config, places)
        for folder in folders:
            state = checkpoint.peek(folder)
            if state:
                summary = run_files.read_summary(folder)
                starts = summary.pop("starts", [])
                is_restarting = start is not None and provenance.is_automatic_restart(start, starts)
                found.append(EarlierRun(folder, header_of(state), summary, is_restarting))
    newest: dict[Path, EarlierRun] = {}
    everyones = [run for of_rank in world.gather(found) for run in of_rank]
    restarting = {run.folder for run in everyones if run.is_restarting}
    for run in sorted(everyones, key=lambda run: run.header["step"]):
        newest[run.folder] = run._replace(is_restarting=run.folder in restarting)
    return world.broadcast([newest[folder] for folder in sorted(newest)])


def _with_these_settings(config: Config, places: Sequence[Path] | None) -> list[Path]:
    """A quick first sieve. Only the whole identity can tell whether one of these is the same run."""
    wanted = {name: getattr(config, name) for name in LENGTH}
    for name, value in fixed_settings(config).items():
        if name not in _REWRITTEN_WHEN_STORED and not user_code.split_reference(value):
            wanted[name] = value
    if places is None:
        places = [folder for folder in DEFAULT_ROOT.glob("*") if _DEFAULT_NAME.fullmatch(folder.name)]
    folders = []
    for folder in places:
        settings = _stored_settings(folder)
        if settings and all(settings.get(name) == value for name, value in wanted.items()):
            folders.append(folder)
    return folders


def _stored_settings(folder: Path) -> dict[str, Any]:
    """From `config.toml`, or more slowly from a checkpoint if a crash has lost or emptied that."""
    with suppress(UserError):
        settings = read_toml(folder / "config.toml")
        if settings:
            return settings
    state = checkpoint.peek(folder)
    return state["config"] if state else {}
