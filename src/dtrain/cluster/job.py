"""What each task of a submitted job runs. A task is one rank.

submitit starts the task's process, and calls `run_task` or `examine_task` in it. Those turn the process into the
`dtrain` command, so that it is set up and ends like any other, and is rid of submitit's signal handler, which would
requeue in the middle of a step. The command then calls `carry_out`.
"""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import submitit

from dtrain.config import Config
from dtrain.config.redaction import redact
from dtrain.errors import PeerFailed
from dtrain.runs import migrate, run_files
from dtrain.runtime.signals import SIGNALS, catch_signals


class _Task(NamedTuple):
    settings: dict[str, Any]
    number: int
    trains: bool  # otherwise it examines the cluster
    folder: Path  # whose event log learns how the job ends


def run_task(settings: dict[str, Any], number: int, local_port: int | None) -> None:
    """Train as one rank of a job, and end the process.

    submitit pickles a call of this function when a job is queued, and the job may start after dtrain has been
    upgraded. So the function's name, module and arguments are a stored format.

    Args:
        settings: The keywords of the run's `Config`, from `without_secrets`.
        number: The run's number within its sweep, or 0.
        local_port: Where the ranks of a `--local` job meet. None under SLURM.
    """
    _become_the_command(_Task(settings, number, trains=True, folder=Path(settings["out"])), local_port)


def examine_task(settings: dict[str, Any], number: int, local_port: int | None) -> None:
    """Run `dtrain doctor --only cluster` as one rank of a job, and end the process.

    The arguments are `run_task`'s, and like those they are a stored format.
    """
    logs = submitit.JobEnvironment().paths.folder
    _become_the_command(_Task(settings, number, trains=False, folder=logs), local_port)


def _become_the_command(task: _Task, local_port: int | None) -> NoReturn:
    if local_port:
        job = submitit.JobEnvironment()
        os.environ.update(
            RANK=str(job.global_rank),
            LOCAL_RANK=str(job.local_rank),
            WORLD_SIZE=str(job.num_tasks),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(local_port),
        )
    with tempfile.TemporaryFile() as file:
        pickle.dump(task, file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # a signal waits until `carry_out` is ready for it
        os.execv(sys.executable, [sys.executable, "-u", "-m", "dtrain", "job-task", str(file.fileno())])


def carry_out(descriptor: int, prepare_process: Callable[[str], None]) -> int:
    """Do the task that waits in the open file `descriptor`, record how it ends, and return the exit status."""
    with open(descriptor, "rb") as file:
        task: _Task = pickle.load(file)
    job = submitit.JobEnvironment()

    def record(kind: str, **facts: Any) -> None:
        with suppress(OSError):  # the disk may be full
            run_files.record(task.folder, kind, job=job.job_id, **facts)

    with catch_signals():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        try:
            config = Config(**migrate.job_settings(_with_secrets(task.settings, task.number)))
            prepare_process(config.device)
            status, is_finished = _train(config) if task.trains else _examine(config)
        except PeerFailed:
            raise
        except Exception as error:  # for `dtrain status`, since a job can fail before its run has a summary
            record("job failed", error=redact(str(error)), restart=int(os.environ.get("SLURM_RESTART_COUNT", 0)))
            raise
        if is_finished and job.global_rank == 0:
            record("job finished")
    return status


def _train(config: Config) -> tuple[int, bool]:
    from dtrain.cluster.requeue import train_and_requeue

    return 0, train_and_requeue(config).status == "finished"


def _examine(config: Config) -> tuple[int, bool]:
    from dtrain.commands.doctor import examine

    status = examine(config, "cluster")
    return status, status == 0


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
