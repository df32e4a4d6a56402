"""`dtrain submit`: check a run here, where a mistake costs seconds, and then queue it."""

import json
import os
import shlex
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from dtrain.cluster import batch_script, job, scheduler, status
from dtrain.cluster.snapshot import snapshot
from dtrain.cluster.sweep import combinations
from dtrain.config import Config
from dtrain.config.slurm import SlurmConfig
from dtrain.distributed.world import World
from dtrain.engine.batch_split import check_batch_split
from dtrain.engine.trainer import Trainer
from dtrain.errors import UserError
from dtrain.runs import checkpoint, identity, run_files
from dtrain.runs.parts import Objects
from dtrain.runs.plan import Plan, make_plan
from dtrain.runs.trained import checkpoint_in
from dtrain.runtime import logs
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest


def submit(slurm: SlurmConfig, flags: dict[str, Any]) -> int:
    logs.configure_logging(0, "stderr" if slurm.dry_run else "stdout")
    configs = {
        name: replace(Config(**flags | swept), requeue=not slurm.local)
        for name, swept in combinations(slurm.sweep).items()
    }
    given_out = next(iter(configs.values())).out
    batch_script.check(slurm, Path(given_out or "runs").expanduser().absolute() / "slurm")
    ranks = slurm.nodes * batch_script.tasks_per_node(slurm)
    checked = {name: _check(config, ranks) for name, config in configs.items()}
    root = Path(given_out).expanduser() if given_out else next(iter(checked.values()))[2]
    if slurm.sweep and not given_out:
        root = Path("runs", f"sweep-{digest(*(folder.name for _, _, folder in checked.values()))[:10]}")
    root = root.absolute()
    if slurm.dry_run:
        print(batch_script.slurm_executor(slurm, root / "slurm", root.name).script(len(configs)))
        return 0
    arguments = []
    for number, (name, (plan, own_identity, _)) in enumerate(checked.items()):
        _check_folder(root / name, plan, own_identity)
        resolved = plan.config
        config = replace(resolved, out=str(root / name), **(copies := snapshot(resolved, root / "slurm" / "snapshot")))
        if copies:
            _check(config, ranks, "The job runs a copy of your .py files, without the other files beside them. ")
        arguments.append(
            (job.without_secrets(vars(config).copy(), number), number, _free_port() if slurm.local else None)
        )
    jobs = dict(zip((root / name for name in configs), _queue(slurm, root, arguments), strict=True))
    for folder, queued in jobs.items():
        with output(folder / run_files.JOB) as file:
            file.write(
                json.dumps({"format": 1, "job": queued.job_id, "local": slurm.local, "submitted": time.time()}).encode()
            )
        log.info(f"Submitted job {queued.job_id}: {folder}")
    log.info(f"Log: {next(iter(jobs.values())).paths.stdout}".replace("%t", "0"))
    log.info(f"State: dtrain status {shlex.quote(str(root))}\nCurves: tensorboard --logdir {shlex.quote(str(root))}")
    return _wait(jobs, root / "slurm", slurm.local) if slurm.wait else 0


def _check(config: Config, ranks: int, preface: str = "") -> tuple[Plan, identity.Identity, Path]:
    """Opens the data, fetches the weights and tries the model, all on this machine's CPU."""
    try:
        plan: Plan = make_plan(config, Objects(), World())
    except OSError as error:
        raise UserError(f"{preface}{error}. Name such files by absolute paths.") from error
    own_identity = identity.identity_of(plan)
    Trainer(replace(plan, config=replace(plan.config, compile=False, precision="fp32", micro_batch_size=None)), World())
    if not config.sync_bn:
        check_batch_split(plan, ranks)
    if config.resume_from:
        checkpoint_in(config.resume_from, "last.pt")
    folder = identity.default_folder(plan, own_identity)
    return plan, own_identity, folder


def _check_folder(folder: Path, plan: Plan, own_identity: identity.Identity) -> None:
    if (row := status.describe([folder])[0])["state"] in ("running", "queued"):
        raise UserError(
            f"{folder} is already {row['state']} (job {row['job']}). Cancel that job, or choose another --out."
        )
    if (folder / "checkpoints" / "last.pt").exists() and not plan.config.fresh:
        with suppress(checkpoint.Damaged):  # the job will fall back to an earlier one
            identity.check_same_run(folder, checkpoint.read(folder / "checkpoints" / "last.pt"), plan, own_identity)
    (folder / run_files.JOB_ERROR).unlink(missing_ok=True)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _queue(slurm: SlurmConfig, root: Path, arguments: list[Any]) -> list[submitit.Job[None]]:
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "ERROR")
    logs = root / "slurm"
    executor = (
        batch_script.local_executor(slurm, logs) if slurm.local else batch_script.slurm_executor(slurm, logs, root.name)
    )
    try:
        return executor.map_array(job.run_task, *zip(*arguments, strict=True))
    except FailedJobError as error:
        raise UserError(f"SLURM refused the job: {str(error).strip()}") from None


def _wait(jobs: dict[Path, submitit.Job[None]], logs: Path, local: bool) -> int:
    shown: dict[Path, int] = {}
    going = True
    while going:
        time.sleep(1)
        queued = None if local else scheduler.queue_states([one.job_id for one in jobs.values()])
        going = any(status.is_alive(int(one.job_id)) for one in jobs.values()) if local else queued != {}
        for path in sorted(path for one in jobs.values() for path in logs.glob(f"{one.job_id}_*_log.out")):
            with path.open("rb") as file:
                file.seek(shown.get(path, 0))
                sys.stdout.buffer.write(file.read())
                shown[path] = file.tell()
        sys.stdout.flush()
    rows = status.describe(list(jobs))
    for row in rows:
        log.info(f"Job {row['job']}: {row['state']}" + (f": {row['error']}" if row["error"] else ""))
    return int(any(row["state"] != "finished" for row in rows))
