"""`dtrain submit`: check a run here, where a mistake costs seconds, and then queue it."""

import os
import shlex
import socket
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from dtrain.cluster import batch_script, cores, job
from dtrain.cluster.environment import outside_any_job
from dtrain.cluster.follow import follow, show_logs
from dtrain.cluster.planning import PlannedRun, check_folder, plan_runs, try_for_later
from dtrain.cluster.snapshot import snapshot
from dtrain.cluster.sweep import combinations, print_results
from dtrain.commands import dry_run
from dtrain.commands.dry_run import Trial
from dtrain.config import Config
from dtrain.config.slurm import SlurmConfig
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models.fetching import fetch_weights
from dtrain.models.hub.repository import leaving_weights_on_the_hub
from dtrain.runs import run_files
from dtrain.runs.lookup import DEFAULT_ROOT
from dtrain.runtime.logs import configure_logging, log


def submit(slurm: SlurmConfig, flags: dict[str, Any]) -> int:
    """Queue the run that `flags` describe, or each run of a sweep. Returns the command's exit status."""
    configure_logging(0, "stderr" if slurm.dry_run else "stdout")
    # By the name of each one's folder in a sweep's. Without a sweep there is one, and its name is empty.
    configs = {name: Config(**flags | swept) for name, swept in combinations(slurm.sweep).items()}
    base = next(iter(configs.values()))
    batch_script.check(slurm, Path(base.out or DEFAULT_ROOT).expanduser().absolute() / "slurm")
    if slurm.local:
        slurm = batch_script.on_this_machine(slurm, base.device)
    if slurm.doctor:
        return _submit_doctor(slurm, base)
    configs = {name: config.overridden(requeue=not slurm.local) for name, config in configs.items()}
    root, runs, fitted = _plan(slurm, configs)
    if slurm.local and len(runs) > 1:
        log.warning(
            f"--local starts all {len(runs)} runs at once, on the same GPUs and cores. `dtrain sweep` takes the same "
            "KEY=A,B words, and trains a set number at a time."
        )
    if slurm.dry_run:
        print(batch_script.slurm_executor(fitted, root / "slurm", root.name).script(len(runs)))
        return 0

    arguments = []
    for number, (name, run) in enumerate(runs.items()):
        check_folder(run)
        copies = snapshot(run.config, root / "slurm" / "snapshot")
        config = run.config.overridden(out=str(root / name), **copies)
        if copies:
            preface = "The job runs a copy of your .py files, without the other files beside them. "
            try_for_later(config, _ranks(slurm), on_meta=True, preface=preface)
        port = _free_port() if slurm.local else None
        arguments.append((job.without_secrets(config.keywords(), number), number, port))
    # Counted beforehand, because a job may record something before sbatch has even returned.
    earlier_events = {root / name: len(run_files.read_events(root / name)) for name in runs}
    queued = _queue_runs(slurm, fitted, root, arguments)
    jobs = {root / name: one for name, one in zip(runs, queued, strict=True)}
    for folder, one in jobs.items():
        _record_submission(folder, one.job_id, slurm.local, earlier_events[folder])
    _announce(jobs, root)
    if not slurm.wait:
        return 0
    status = follow(jobs, root / "slurm", slurm.local)
    if slurm.sweep:
        print_results(root)
    return status


def _ranks(slurm: SlurmConfig) -> int:
    return slurm.nodes * batch_script.tasks_per_node(slurm)


def _plan(slurm: SlurmConfig, configs: dict[str, Config]) -> tuple[Path, dict[str, PlannedRun], SlurmConfig]:
    """Check the runs and describe the first. Returns their folder, the runs, and `slurm` with the cores they need."""
    on_gpus = batch_script.has_gpus(slurm) and next(iter(configs.values())).device != "cpu"
    hardware = cores.hardware_of(slurm) if on_gpus and not slurm.local else None
    demands: list[cores.Demand | None] = []

    def examine(trial: Trial) -> None:
        if not demands:
            log.info("\n".join(dry_run.describe(trial, _ranks(slurm), on_gpus)))
        demands.append(cores.demand_of(trial.plan, _ranks(slurm), hardware) if hardware else None)
        if not slurm.dry_run:  # the nodes may have no network. A run that continues needs only its teacher.
            config = trial.plan.config
            fetch_weights(replace(config, pretrained=False) if trial.stored else config, World())

    with leaving_weights_on_the_hub() if slurm.dry_run else nullcontext():
        root, runs = plan_runs(configs, _ranks(slurm), on_meta=True, examine=examine)
    if hardware:
        slurm = replace(slurm, cpus_per_task=cores.choose(slurm, hardware, [one for one in demands if one]))
    return root, runs, slurm


def _submit_doctor(slurm: SlurmConfig, config: Config) -> int:
    """Queue `dtrain doctor --only cluster`. It needs neither the data nor the model, and leaves only its logs."""
    root = Path(config.out or DEFAULT_ROOT / "doctor").expanduser().absolute()
    logs = root / "slurm"
    if slurm.dry_run:
        print(batch_script.slurm_executor(slurm, logs, root.name).script(runs=1))
        return 0
    port = _free_port() if slurm.local else None
    earlier_events = len(run_files.read_events(logs))
    (queued,) = _queue(slurm, root, job.examine_task, [(job.without_secrets(config.keywords(), 0), 0, port)])
    log.info(f"Submitted job {queued.job_id}, which checks the cluster.\nIts report: {_first_log(queued)}")
    if not slurm.wait:
        return 0
    show_logs([queued.job_id], logs, slurm.local)
    # Without accounting, SLURM forgets a job's exit status.
    endings = [(event["event"], event.get("job")) for event in run_files.read_events(logs)[earlier_events:]]
    return 0 if ("job finished", queued.job_id) in endings else 1


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _queue_runs(asked: SlurmConfig, fitted: SlurmConfig, root: Path, arguments: list[Any]) -> list[submitit.Job[None]]:
    """A cluster may allow fewer cores than its nodes have, so a number that dtrain has raised gives way."""
    try:
        return _queue(fitted, root, job.run_task, arguments)
    except UserError as refusal:
        usual = batch_script.cpus_per_task(asked)
        if batch_script.cpus_per_task(fitted) <= usual:
            raise
        log.warning(f"{refusal}\nAsking again, with {usual} cores for each rank.")
    return _queue(asked, root, job.run_task, arguments)


def _queue(slurm: SlurmConfig, root: Path, task: Callable[..., None], arguments: list[Any]) -> list[submitit.Job[None]]:
    """One job for each tuple of `task`'s arguments. Several make a job array."""
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "ERROR")
    executor: submitit.Executor
    if slurm.local:
        executor = batch_script.local_executor(slurm, root / "slurm")
    else:
        executor = batch_script.slurm_executor(slurm, root / "slurm", root.name)
    try:
        with outside_any_job():
            return executor.map_array(task, *zip(*arguments, strict=True))
    except FailedJobError as error:
        raise UserError(f"SLURM refused the job: {str(error).strip()}") from None


def _record_submission(folder: Path, job_id: str, local: bool, earlier_events: int) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        run_files.record(folder, "submitted", job=job_id, local=local, earlier_events=earlier_events)
    except OSError as error:
        raise UserError(f"Job {job_id} is queued, but cannot write to {folder}: {error.strerror}.") from None


def _first_log(queued: submitit.Job[None]) -> Path:
    """The log of a job's rank 0."""
    return queued.paths.stdout.with_name(queued.paths.stdout.name.replace("%t", "0"))


def _announce(jobs: dict[Path, submitit.Job[None]], root: Path) -> None:
    """Tell the user where to look."""
    for folder, queued in jobs.items():
        log.info(f"Submitted job {queued.job_id}: {folder}")
    first = next(iter(jobs.values()))
    log.info(f"Log: {_first_log(first)}")
    log.info(f"State: dtrain status {shlex.quote(str(root))}\nCurves: tensorboard --logdir {shlex.quote(str(root))}")
    if len(jobs) > 1:
        log.info(f"Results, of the runs that have finished: dtrain compare {shlex.quote(str(root))}")
