"""A run's folder as other processes see it: its summary, and the lock of whoever is writing there."""

import errno
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from dtrain.errors import UserError
from dtrain.runtime.files import atomic
from dtrain.runtime.tables import to_json

FORMAT = 1
LOCK, JOB, JOB_ERROR = ".lock", "job.json", "job-error.txt"


def read_summary(folder: Path) -> dict[str, Any]:
    """{} if there is none to read: the checkpoint, not the summary, is what a run continues from."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(summary, dict) or "status" not in summary:
        return {}
    if summary.get("format", FORMAT) > FORMAT:
        raise UserError(f"{folder} was written by a newer dtrain (format {summary['format']}). Upgrade dtrain.")
    return summary


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    with atomic(folder / "summary.json", durable=summary["status"] != "running") as file:
        file.write(to_json({"format": FORMAT} | summary, indent=1).encode() + b"\n")


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    """A POSIX lock: it works over NFS, forked workers do not inherit it, and it dies with its holder."""
    try:
        fcntl.lockf(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)  # a file system without locks cannot refuse
    return True


def is_live(folder: Path) -> bool:
    try:
        descriptor = os.open(folder / LOCK, os.O_RDONLY)
    except OSError:
        return False
    try:
        return not try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def read_job(folder: Path) -> dict[str, Any]:
    """What `dtrain submit` noted of the run's latest job, with its last error."""
    try:
        job = dict(json.loads((folder / JOB).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return job | {"error": (folder / JOB_ERROR).read_text() if (folder / JOB_ERROR).exists() else None}
