"""The three files through which a run is followed and continued: its lock, its summary and its event log.

The lock says whether the run is alive, and the summary how far it has got. The event log says what has happened to
it. It is only ever appended to, so it survives a crash that empties the summary. Its events are:

    start          a start begins to train; it has that start's entry in the summary
    saved          the run has its first checkpoint
    unreadable     a sample could not be read
    moved aside    `--fresh` has moved the run away, so the events above are of another run
    submitted      `dtrain submit` has queued `job`; `earlier_events` counts the events from before it did
    job finished   that job has come to its end, even if it found nothing left to train
    job failed     an `error` has ended it, in its start number `restart`
    fault          a rank says why its job is failing (`runtime/slurm_job.py`)
    stopped        a rank says that the run is saved, and whether it was out of time
    cancelled      `dtrain supervise` has seen `scancel` end the job
    requeued       or it has requeued the job after a fault
    excluded       and keeps it off a `node`

Nothing here imports torch.
"""

import errno
import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtrain.errors import UserError
from dtrain.runs import migrate
from dtrain.runtime import event_log
from dtrain.runtime.event_log import Event
from dtrain.runtime.files import atomic, json_in
from dtrain.runtime.tables import to_json

FORMAT = 1  # of summary.json
LOCK = ".lock"  # locked by the process that writes to the folder, for as long as it lives
EVENTS = "dtrain-events.jsonl"
_OF_A_JOB = ("submitted", "job finished", "job failed", "fault", "stopped", "cancelled", "requeued", "excluded")
_SEARCH_DEPTH = 4


def read_summary(folder: Path) -> dict[str, Any]:
    """The contents of the run's `summary.json`, or {} if it is absent, damaged or not dtrain's.

    A bad summary is no error, because a run continues from its checkpoint and then writes a new summary.
    """
    summary = json_in(folder / "summary.json")
    if "status" not in summary:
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


class SummaryFile:
    """Records a start, which is the last of `fields["starts"]`, and then keeps the summary up to date.

    On a rank that keeps no folder, `folder` is None and nothing is written. `check_is_own` is called before each
    update, and raises if the folder is no longer this run's.
    """

    def __init__(
        self, folder: Path | None, fields: dict[str, Any], check_is_own: Callable[[], None] = lambda: None
    ) -> None:
        self._folder = folder
        self._check_is_own = check_is_own
        self._fields = fields | {"updated": round(time.time(), 1)}
        if folder is None:
            return
        known = {(start.get("id"), start.get("time")) for start in starts_of(folder)}
        *earlier, own = fields["starts"]
        missed = [start for start in earlier if (start.get("id"), start.get("time")) not in known]  # by this node
        for start in (*missed, own):
            record(folder, "start", **start)
        write_summary(folder, self._fields, durable=True)

    def update(self, **changes: Any) -> None:
        self._fields |= changes | {"updated": round(time.time(), 1)}
        if self._folder:
            self._check_is_own()
            write_summary(self._folder, self._fields)

    def record_failure(self, message: str) -> None:
        with suppress(OSError, UserError):  # the failure may be a full disk, or the loss of the folder
            self.update(status="failed", error=message)


def read_events(folder: Path) -> list[Event]:
    """All that has happened in `folder`, oldest first."""
    if (folder / EVENTS).exists():
        return event_log.read(folder / EVENTS)
    return migrate.events_of(folder) if any(folder.glob("*.json")) else []


def record(folder: Path, kind: str, /, **facts: Any) -> None:
    """Append an event to the log in `folder`, as in `record(folder, "excluded", job="41", node="gpu07")`."""
    not_yet_logged = [] if (folder / EVENTS).exists() else read_events(folder)
    event_log.append(folder / EVENTS, [*not_yet_logged, event_log.event(kind, **facts)])


def events_of_run(folder: Path, kind: str | None = None) -> list[Event]:
    """The events of the run that is now in `folder`, or those of one `kind`. A job's are not among them."""
    events: list[Event] = []
    for event in read_events(folder):
        if event["event"] == "moved aside":
            events.clear()
        elif event["event"] not in _OF_A_JOB and kind in (None, event["event"]):
            events.append(event)
    return events


def starts_of(folder: Path) -> list[dict[str, Any]]:
    """The run's starts by its event log, as the summary lists them."""
    starts = events_of_run(folder, "start")
    return [{name: value for name, value in start.items() if name != "event"} for start in starts]


def was_submitted(folder: Path) -> bool:
    """Whether `dtrain submit` has ever queued a job for `folder`."""
    return any(event["event"] == "submitted" for event in read_events(folder))


def find_runs(root: Path, depth: int = _SEARCH_DEPTH) -> list[Path]:
    """The folders of the runs at most `depth` levels below `root`, sorted. `root` may be a run itself."""
    if read_summary(root) or was_submitted(root):
        return [root]
    if depth == 0:
        return []
    runs = []
    for path in sorted(root.iterdir()):
        if path.is_dir() and os.access(path, os.R_OK | os.X_OK):
            runs += find_runs(path, depth - 1)
    return runs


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
