"""Checking runs that will start later, and choosing their folders. Here a mistake costs seconds, and not a night."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dtrain.cluster import status
from dtrain.cluster.cores import warn_of_too_few_cores
from dtrain.config import Config
from dtrain.distributed.world import World
from dtrain.engine.ddp import micro_batch_rows
from dtrain.engine.trainer import Trainer
from dtrain.errors import UserError
from dtrain.models.sync_batch_norm import synchronize_batch_norms
from dtrain.runs import checkpoint, run_files
from dtrain.runs.lookup import DEFAULT_ROOT, Lookup
from dtrain.runs.parts import Objects
from dtrain.runs.plan import make_plan
from dtrain.runtime.seeding import digest


class PlannedRun(NamedTuple):
    """All that is kept of a run that was tried out. The models and datasets of a whole sweep would fill the memory."""

    folder: Path
    config: Config  # the user's settings, with absolute paths. What they leave open is decided when the run starts.
    is_finished: bool = False  # as far as can be told without reading its images


def plan_runs(configs: dict[str, Config], ranks: int, cores: int | None = None) -> tuple[Path, dict[str, PlannedRun]]:
    """Try each run out, and return the folder that holds them all, and the runs. Nothing is written there.

    Args:
        configs: By the name of each one's folder in the sweep's. A lone run has an empty name.
        ranks: How many will train each run.
        cores: Those of each rank, if it has a GPU to feed. The first run tells whether they are enough.
    """
    base = next(iter(configs.values()))
    sweeps = _earlier_sweeps(set(configs))
    runs: dict[str, PlannedRun] = {}
    for name, config in configs.items():
        out = str(Path(base.out, name)) if base.out else None
        places = [sweep / name for sweep in sweeps] if name else None
        runs[name] = try_out(config.overridden(out=out), ranks, places=places, cores=None if runs else cores)

    root = _root_folder(base, runs)
    for name, run in runs.items():
        folder = root / name
        if run.folder.absolute() == folder:
            runs[name] = run._replace(folder=folder)
        elif checkpoint.files_in(folder):  # a default folder, which only all the runs together could name
            runs[name] = try_out(configs[name].overridden(out=str(folder)), ranks)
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


def try_out(
    command: Config, ranks: int, preface: str = "", places: list[Path] | None = None, cores: int | None = None
) -> PlannedRun:
    """Open the data, fetch the weights and try the model, all on this machine's CPU. It computes no digests."""
    objects, world = Objects(), World()
    try:
        lookup = Lookup(command, objects, world, places=places)
        likeliest = lookup.compare_data()
        plan = make_plan(lookup.command, objects, world, lookup.data_for(likeliest), likeliest)
        stored = lookup.find(plan)
        if stored is not likeliest:
            plan = make_plan(lookup.command, objects, world, lookup.data_for(stored), stored)
    except OSError as error:
        raise UserError(f"{preface}{error}. Name such files by absolute paths.") from error
    on_this_cpu = replace(plan.config, compile=False, precision="fp32", micro_batch_size=None)
    Trainer(replace(plan, config=on_this_cpu), world)
    if plan.config.sync_bn and plan.config.device != "cpu":  # as the job will on its GPUs
        synchronize_batch_norms(plan.model)
    micro_batch_rows(plan, ranks, rank=0)  # it refuses a batch that these ranks cannot split
    if cores:
        warn_of_too_few_cores(plan, cores, ranks)
    if stored is None:
        return PlannedRun(lookup.folder_of_new_run(plan), lookup.command)
    is_finished = stored.has_ended and stored.header["step"] == plan.total_steps
    return PlannedRun(stored.folder, lookup.command, is_finished)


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
