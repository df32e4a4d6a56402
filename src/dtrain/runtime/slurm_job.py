"""What a process knows of its SLURM job, and how the ranks tell the job's batch script why they end early.

The ranks cannot be relied on to requeue their job: srun kills them all as soon as one has exited, and in a container
they have no `scontrol`. The batch script outlives them, outside any container. So `dtrain supervise`, which runs there,
names an event log in `LOG_VARIABLE`, and reads what the first rank to end has recorded there.
"""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from dtrain.runtime import event_log

LOG_VARIABLE = "DTRAIN_EVENT_LOG"

# An error lies in the config or the code, and would come again. The others may not, so the job is requeued.
Cause = Literal["error", "hang", "lost rank", "hardware fault", "storage outage"]
# What NFS, Lustre and FUSE answer while their servers are gone.
_OUTAGE_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN)


class Stop(NamedTuple):
    """An orderly end of a start, before the end of its run."""

    run: str  # its folder
    is_out_of_time: bool  # by SLURM's warning or by --time-budget
    steps: int  # that this start took
    has_remote_data: bool


def slurm_job() -> str | None:
    """The job's id, or None outside SLURM.

    In a job array it is ARRAY_TASK, because the bare id of an array's last task stands for the whole array.
    """
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_srun_task(env: Mapping[str, str]) -> bool:
    """Whether this process, whose `env` has the variables of one of srun's tasks, is indeed a rank.

    An interactive shell is a task too, but its commands run alone. It also passes its variables on to every batch
    script and task that is started from it. So the variables cannot settle this, and the task's process has to.
    """
    try:
        task = psutil.Process(int(env.get("SLURM_TASK_PID", os.getpid())))
    except psutil.Error:  # a container can hide it
        task = psutil.Process()
    is_interactive = "SLURM_PTY_PORT" in env and task.terminal() is not None
    return not is_interactive and not _is_batch_script(task)


def _is_batch_script(task: psutil.Process) -> bool:
    with suppress(psutil.Error):
        if any(word.endswith("/slurm_script") for word in task.cmdline()):
            return True
        # After `exec` only its parent tells, whose title is "slurmstepd: [41.batch]". Some clusters hide that one.
        return ".batch]" in " ".join(psutil.Process(task.ppid()).cmdline())
    return False


def is_outage(error: BaseException) -> bool:
    """Whether `error` says that a file system has failed, and not that a file is missing, forbidden or too large."""
    return isinstance(error, OSError) and error.errno in _OUTAGE_ERRORS


def is_supervised() -> bool:
    """Whether this process runs under `dtrain supervise`. If not, the functions below do nothing."""
    return LOG_VARIABLE in os.environ


def record_fault(cause: Cause, node: str = "") -> None:
    """Say why the job is failing, before any rank exits. Only the first to do so counts.

    Args:
        cause: What went wrong.
        node: SLURM's name for the node at fault, if that is known. The requeued job avoids that node. A hardware
            fault is this node's.
    """
    if cause == "hardware fault":
        node = os.environ.get("SLURMD_NODENAME", "")
    _record("fault", cause=cause, node=node)


def record_stop(stop: Stop) -> None:
    """Say that the run has been saved, and is not finished."""
    _record("stopped", **stop._asdict())


def _record(kind: str, **facts: Any) -> None:
    if is_supervised():
        with suppress(OSError):
            event_log.append(Path(os.environ[LOG_VARIABLE]), [event_log.event(kind, job=slurm_job(), **facts)])
