"""What a process knows of its SLURM job, and how a failing rank tells the job's batch script why.

The ranks of a failing job cannot be relied on to requeue it, because srun kills them all as soon as one has exited.
The batch script outlives them. So `dtrain supervise`, which runs there, names an event log in `LOG_VARIABLE`, and
reads what the first rank to fail has recorded there.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from dtrain.runtime import event_log

LOG_VARIABLE = "DTRAIN_EVENT_LOG"

# An error lies in the config or the code, and would come again. The others may not, so the job is requeued.
# A "busy server" kept the step waiting for its data when the time limit came.
Cause = Literal["error", "hang", "lost rank", "busy server"]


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


def record_fault(cause: Cause, node: str = "") -> None:
    """Say why the job is failing, before any rank exits. Only the first to do so counts.

    It does nothing unless the job runs under `dtrain supervise`.

    Args:
        cause: What went wrong.
        node: SLURM's name for the node at fault, if that is known. The requeued job avoids that node.
    """
    if LOG_VARIABLE not in os.environ:
        return
    with suppress(OSError):
        fault = event_log.event("fault", job=slurm_job(), cause=cause, node=node)
        event_log.append(Path(os.environ[LOG_VARIABLE]), [fault])
