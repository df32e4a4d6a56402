"""The small files through which other processes, such as `dtrain status`, follow a run without disturbing it."""

import errno
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from dtrain.errors import UserError
from dtrain.runtime.files import atomic
from dtrain.runtime.tables import to_json

FORMAT = 1  # of summary.json
HISTORY = ".history.json"  # what a run must not forget, whatever happens to its summary
LOCK = ".lock"  # locked by the process that writes to the folder, for as long as it lives
JOB = "job.json"  # what `dtrain submit` noted about the run's latest SLURM job
JOB_ERROR = "job-error.txt"  # the error that ended that job, if one did
JOB_DONE = ".job-done"  # that job has come to its end, even if it found nothing left to train


def read_summary(folder: Path) -> dict[str, Any]:
    """The contents of the run's `summary.json`, or {} if it is absent, damaged or not dtrain's.

    A bad summary is no error, because a run continues from its checkpoint and then writes a new summary.
    """
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(summary, dict) or "status" not in summary:
        return {}
    if summary.get("format", FORMAT) > FORMAT:
        raise UserError(f"{folder} was written by a newer dtrain (format {summary['format']}). Upgrade dtrain.")
    return summary


def write_summary(folder: Path, summary: dict[str, Any], durable: bool = False) -> None:
    """Replace the run's `summary.json` in one move, so that a reader never sees half of it.

    A running job rewrites its summary often, so it waits for the disk only with `durable`, or once the run has ended.
    """
    text = to_json({"format": FORMAT} | summary, indent=1) + "\n"
    has_ended = summary["status"] != "running"
    with atomic(folder / "summary.json", durable=durable or has_ended) as file:
        file.write(text.encode())


def read_history(folder: Path) -> dict[str, Any]:
    """The facts that `update_history` has stored, or {} if there are none, as in a run of dtrain 0.1.0.

    `starts` is a copy of the summary's. `has_saved` is True once the run has had a checkpoint.
    """
    try:
        history = json.loads((folder / HISTORY).read_bytes())
    except (OSError, ValueError):
        return {}
    return history if isinstance(history, dict) and "dtrain_format" in history else {}


def update_history(folder: Path, **facts: Any) -> None:
    """Store `facts` so that they survive a crash of the machine, which can leave `summary.json` empty."""
    history = read_history(folder) | facts | {"dtrain_format": FORMAT}
    with atomic(folder / HISTORY) as file:
        file.write(to_json(history).encode())


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    """Lock an open file without waiting. The result is False only if another process holds the lock.

    It is a POSIX lock, because that works over NFS, is not inherited by forked loader workers, and is released
    when its holder dies. On a file system without locks the result is True, so that a run can still start.
    """
    try:
        fcntl.lockf(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:
        held_by_another = error.errno in (errno.EACCES, errno.EAGAIN)
        return not held_by_another
    return True


def is_live(folder: Path) -> bool:
    """Whether another process is training in `folder`. The summary cannot tell: a killed run's says "running"."""
    try:
        descriptor = os.open(folder / LOCK, os.O_RDONLY)
    except OSError:
        return False
    try:
        return not try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def read_job(folder: Path) -> dict[str, Any]:
    """What `dtrain submit` noted about the run's latest job, or {} if there is no such note.

    The key `error` is added. It holds the error that ended the job, or None.
    """
    try:
        job = dict(json.loads((folder / JOB).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    error_file = folder / JOB_ERROR
    job["error"] = error_file.read_text() if error_file.exists() else None
    return job
