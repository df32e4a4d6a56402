"""What each task of a submitted job runs."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit

from dtrain.cli.exits import guarded, leave
from dtrain.config import Config
from dtrain.config.redaction import redact
from dtrain.runs.run_files import JOB_ERROR
from dtrain.runtime.resources import import_torch_quickly
from dtrain.runtime.signals import catch_signals


def secret_name(setting: str, number: int) -> str:
    return f"DTRAIN_SECRET_{number}_{setting.upper()}"


def without_secrets(settings: dict[str, Any], number: int) -> dict[str, Any]:
    """submitit stores a job's arguments on disk, so credentials travel in the environment instead."""
    secrets = {name: value for name, value in settings.items() if isinstance(value, str) and redact(value) != value}
    os.environ.update({secret_name(name, number): value for name, value in secrets.items()})
    return settings | {name: redact(value) for name, value in secrets.items()}


def run_task(settings: dict[str, Any], number: int, local_port: int | None) -> None:
    settings = {name: os.environ.get(secret_name(name, number), value) for name, value in settings.items()}
    if local_port:
        task = submitit.JobEnvironment()
        os.environ.update(RANK=str(task.global_rank), LOCAL_RANK=str(task.local_rank), WORLD_SIZE=str(task.num_tasks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(local_port))
    else:  # left over from the shell that submitted, they would hide SLURM's own
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"):
            os.environ.pop(name, None)

    def work() -> int:
        import_torch_quickly()
        from dtrain.cluster.requeue import train_and_requeue

        train_and_requeue(Config(**settings))
        return 0

    def record(message: str) -> None:
        with suppress(OSError):
            Path(settings["out"], JOB_ERROR).write_text(message, errors="replace")

    # submitit's own handler would requeue in the middle of a step, so it never gets the signals back.
    with catch_signals():
        leave(guarded(work, record))
