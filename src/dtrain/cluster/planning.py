"""Checking runs that will start later, and choosing their folders. Here a mistake costs seconds, and not a night."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dtrain.cluster import status
from dtrain.config import Config, ResolvedConfig
from dtrain.distributed.world import World
from dtrain.engine.batch_split import micro_batch_rows
from dtrain.engine.trainer import Trainer
from dtrain.errors import UserError
from dtrain.models.sync_batch_norm import synchronize_batch_norms
from dtrain.runs import checkpoint, run_files
from dtrain.runs.comparison import Run
from dtrain.runs.earlier import DEFAULT_ROOT
from dtrain.runs.lookup import look_up
from dtrain.runs.parts import Objects
from dtrain.runs.plan import Plan
from dtrain.runtime.seeding import digest


class PlannedRun(NamedTuple):
    """All that is kept of a run that was tried out. The models and datasets of a whole sweep would fill the memory."""

    folder: Path
    config: ResolvedConfig
    is_finished: bool = False
    refusal: str | None = None  # why it cannot continue the run that its folder holds


def plan_runs(
    configs: dict[str, Config], ranks: int, examine_first: Callable[[Plan], None] | None = None
) -> tuple[Path, dict[str, PlannedRun]]:
    """Try each run out, and return the folder that holds them all, and the runs. Nothing is written there.

    Args:
        configs: By the name of each one's folder in the sweep's. A lone run has an empty name.
        ranks: How many will train each run.
        examine_first: Called with the first run's plan, while its model and its data are at hand.
    """
    base = next(iter(configs.values()))
    sweeps = _earlier_sweeps(set(configs))
    runs: dict[str, PlannedRun] = {}
    for name, config in configs.items():
        out = str(Path(base.out, name)) if base.out else None
        places = [sweep / name for sweep in sweeps] if name else None
        tried = try_out(replace(config, out=out), ranks, places=places)
        if examine_first and not runs:
            examine_first(tried.plan)
        runs[name] = _planned(tried)

    root = _root_folder(base, runs)
    for name, run in runs.items():
        folder = root / name
        if run.folder.absolute() == folder:
            runs[name] = run._replace(folder=folder)
        elif checkpoint.files_in(folder):  # a default folder, which only all the runs together could name
            runs[name] = _planned(try_out(replace(configs[name], out=str(folder)), ranks))
        else:
            runs[name] = PlannedRun(folder, run.config)
    return root, runs


def check_folder(run: PlannedRun) -> None:
    """Refuse now what the run would refuse after its wait."""
    (row,) = status.describe([run.folder])
    if row["state"] in ("running", "queued"):
        job = f" (job {row['job']})" if row["job"] else ""
        raise UserError(f"{run.folder} is already {row['state']}{job}. Stop that run, or choose another --out.")
    if run.refusal:
        raise UserError(run.refusal)


def _planned(run: Run) -> PlannedRun:
    config = run.plan.config
    state = None if config.fresh else checkpoint.peek(run.folder)
    if state is None:
        return PlannedRun(run.folder, config)
    summary = run_files.read_summary(run.folder)
    try:
        run.check_continues(state, summary)
    except UserError as error:
        return PlannedRun(run.folder, config, refusal=str(error))
    is_finished = summary.get("status") == "finished" and state["step"] == run.plan.total_steps
    return PlannedRun(run.folder, config, is_finished)


def _earlier_sweeps(names: set[str]) -> list[Path]:
    """The default folders of sweeps over these very values."""
    sweeps = [folder for folder in DEFAULT_ROOT.glob("sweep-*") if folder.is_dir()]
    return [sweep for sweep in sweeps if {note.parent.name for note in sweep.glob(f"*/{run_files.JOB}")} == names]


def try_out(config: Config, ranks: int, preface: str = "", places: list[Path] | None = None) -> Run:
    """Open the data, fetch the weights and try the model, all on this machine's CPU."""
    try:
        run = look_up(config, Objects(), World(), places=places)
    except OSError as error:
        raise UserError(f"{preface}{error}. Name such files by absolute paths.") from error
    on_this_cpu = replace(run.plan.config, compile=False, precision="fp32", micro_batch_size=None)
    Trainer(replace(run.plan, config=on_this_cpu), World())
    if config.sync_bn and config.device != "cpu":  # as the job will on its GPUs
        synchronize_batch_norms(run.plan.model)
    micro_batch_rows(run.plan, ranks, rank=0)  # it refuses a batch that these ranks cannot split
    return run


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
