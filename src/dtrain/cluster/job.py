"""What each task of a submitted job runs. A task is one rank, and its process starts here instead of in `cli/`."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import submitit

from dtrain.cli.exits import exit_now, run_or_exit
from dtrain.cli.process import prepare_process
from dtrain.config import Config
from dtrain.config.redaction import redact
from dtrain.runs.run_files import JOB_DONE, JOB_ERROR
from dtrain.runtime.signals import allow_exit, catch_signals


def run_task(settings: dict[str, Any], number: int, local_port: int | None) -> None:
    """Train as one rank of a job, and end the process.

    submitit pickles a call of this function when a job is queued, and the job may start after dtrain has been
    upgraded. So the function's name, module and arguments are a stored format.

    Args:
        settings: The run's `Config` as a dict, from `without_secrets`.
        number: The run's number within its sweep, or 0.
        local_port: Where the ranks of a `--local` job meet. None under SLURM.
    """
    settings = _with_secrets(settings, number)
    _set_rank_variables(local_port)
    folder = Path(settings["out"])
    is_first_task = submitit.JobEnvironment().global_rank == 0

    def train() -> int:
        if is_first_task and "SLURM_RESTART_COUNT" in os.environ:
            (folder / JOB_ERROR).unlink(missing_ok=True)  # it is the error of the job's previous start
        config = Config(**settings)
        prepare_process(config.device)
        from dtrain.cluster.requeue import train_and_requeue

        result = train_and_requeue(config)
        if is_first_task and result.status == "finished":
            with suppress(OSError):
                (folder / JOB_DONE).touch()
        return 0

    def record_error(message: str) -> None:
        """For `dtrain status`, since a job can fail before its run has a summary.

        Only the first error is kept. A later one may just say that the first rank has gone.
        """
        with suppress(OSError), (folder / JOB_ERROR).open("x", errors="replace") as file:
            file.write(message)

    _run_and_exit(train, on_error=record_error)


def examine_task(settings: dict[str, Any], number: int, local_port: int | None) -> None:
    """Run `dtrain doctor --only cluster` as one rank of a job, and end the process.

    The arguments are `run_task`'s, and like those they are a stored format.
    """
    settings = _with_secrets(settings, number)
    _set_rank_variables(local_port)
    task = submitit.JobEnvironment()

    def examine_cluster() -> int:
        config = Config(**settings)
        prepare_process(config.device)
        from dtrain.commands.doctor import examine

        status = examine(config, "cluster")
        if task.global_rank == 0 and status == 0:
            passed_file(task.paths.folder, task.job_id).touch()
        return status

    _run_and_exit(examine_cluster, on_error=lambda message: None)


def passed_file(logs: Path, job_id: str) -> Path:
    """The file that `examine_task` makes if it finds no fault. Without accounting, SLURM forgets an exit status."""
    return logs / f"{job_id}_passed"


def _run_and_exit(work: Callable[[], int], on_error: Callable[[str], None]) -> NoReturn:
    # submitit's own signal handler would requeue in the middle of a step. The process ends inside this block, so
    # that handler never gets the signals back.
    with allow_exit(), catch_signals():
        exit_now(run_or_exit(work, on_error=on_error))


def _set_rank_variables(local_port: int | None) -> None:
    if local_port:
        task = submitit.JobEnvironment()
        os.environ.update(
            RANK=str(task.global_rank),
            LOCAL_RANK=str(task.local_rank),
            WORLD_SIZE=str(task.num_tasks),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(local_port),
        )
    else:
        # A job inherits the shell that submitted it, and these would hide srun's own variables.
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"):
            os.environ.pop(name, None)


def without_secrets(settings: dict[str, Any], number: int) -> dict[str, Any]:
    """A copy of `settings` with credentials masked, such as a password in a URL.

    submitit stores a job's arguments on disk. So the real values are put in this process's environment, which the
    job inherits. `number` tells the runs of a sweep apart.
    """
    masked = dict(settings)
    for name, value in settings.items():
        if isinstance(value, str) and redact(value) != value:
            os.environ[_secret_variable(name, number)] = value
            masked[name] = redact(value)
        else:  # an earlier job's value, left by this program or by the job that it runs in, would replace this one
            os.environ.pop(_secret_variable(name, number), None)
    return masked


def _with_secrets(settings: dict[str, Any], number: int) -> dict[str, Any]:
    return {name: os.environ.get(_secret_variable(name, number), value) for name, value in settings.items()}


def _secret_variable(setting: str, number: int) -> str:
    return f"DTRAIN_SECRET_{number}_{setting.upper()}"
