"""Checking runs that will start later, and choosing their folders. Here a mistake costs seconds, and not a night."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dtrain.cluster import status
from dtrain.commands.dry_run import Trial, try_out
from dtrain.config import Config
from dtrain.errors import UserError
from dtrain.runs import checkpoint, run_files
from dtrain.runs.lookup import DEFAULT_ROOT
from dtrain.runtime.seeding import digest


class PlannedRun(NamedTuple):
    """All that is kept of a run that was tried out. The models and datasets of a whole sweep would fill the memory."""

    folder: Path
    config: Config  # the user's settings, with absolute paths. What they leave open is decided when the run starts.
    is_finished: bool = False  # as far as can be told without reading its images


def plan_runs(
    configs: dict[str, Config], ranks: int, on_meta: bool, examine: Callable[[Trial], None] = lambda trial: None
) -> tuple[Path, dict[str, PlannedRun]]:
    """Try each run out, and return the folder that holds them all, and the runs. Nothing is written there.

    Args:
        configs: By the name of each one's folder in the sweep's. A lone run has an empty name.
        ranks: How many will train each run.
        on_meta: Whether to try the models on the meta device, and not on the CPU with their weights.
        examine: Called with each run's trial, while its model and data are at hand.
    """
    base = next(iter(configs.values()))
    sweeps = _earlier_sweeps(set(configs))
    runs: dict[str, PlannedRun] = {}
    for name, config in configs.items():
        out = str(Path(base.out, name)) if base.out else None
        places = [sweep / name for sweep in sweeps] if name else None
        trial = try_for_later(config.overridden(out=out), ranks, on_meta, places)
        examine(trial)
        runs[name] = _planned(trial)

    root = _root_folder(base, runs)
    for name, run in runs.items():
        folder = root / name
        if run.folder.absolute() == folder:
            runs[name] = run._replace(folder=folder)
        elif checkpoint.files_in(folder):  # a default folder, which only all the runs together could name
            runs[name] = _planned(try_for_later(configs[name].overridden(out=str(folder)), ranks, on_meta))
        else:
            runs[name] = PlannedRun(folder, run.config)
    return root, runs


def check_folder(run: PlannedRun) -> None:
    """Refuse now what the run would refuse after its wait."""
    (row,) = status.describe([run.folder])
    if row["state"] in ("running", "queued"):
        job = f" (job {row['job']})" if row["job"] else ""
        raise UserError(f"{run.folder} is already {row['state']}{job}. Stop that run, or choose another --out.")


def _earlier_sweeps(names: set[str]) -> list[Path]:
    """The default folders of sweeps over these values. One on this machine may have begun only some of its runs."""
    sweeps = []
    for sweep in DEFAULT_ROOT.glob("sweep-*/"):
        submitted = {run.name for run in sweep.glob("*/") if run_files.was_submitted(run)}
        begun = {summary.parent.name for summary in sweep.glob("*/summary.json")}
        if submitted == names or (begun and not submitted and begun <= names):
            sweeps.append(sweep)
    return sweeps


def try_for_later(
    command: Config, ranks: int, on_meta: bool, places: list[Path] | None = None, preface: str = ""
) -> Trial:
    """`try_out`, with the cure for code that opens a file which it will not find when it runs."""
    try:
        return try_out(command, ranks, places, on_meta)
    except OSError as error:
        raise UserError(f"{preface}{error}. Name such files by absolute paths.") from error


def _planned(trial: Trial) -> PlannedRun:
    return PlannedRun(trial.folder, trial.command, trial.is_finished)


def _root_folder(base: Config, runs: dict[str, PlannedRun]) -> Path:
    """The run's folder, or the one that holds a sweep's runs."""
    if base.out:
        return Path(base.out).expanduser().absolute()
    if "" in runs:
        return runs[""].folder.absolute()
    for name, run in runs.items():
        if run.folder.name == name:  # it was found in an earlier sweep
            return run.folder.parent.absolute()
    return (DEFAULT_ROOT / f"sweep-{digest(*(run.folder.name for run in runs.values()))[:10]}").absolute()
