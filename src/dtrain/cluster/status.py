"""`dtrain status`: the state of each run in a folder. Nothing here imports torch, so the answer comes at once.

A run that is killed cannot record that, so its summary says "running" for ever. Whether it really is comes from the
lock on its folder and from SLURM's queue. The states are queued, running, finished, interrupted, cancelled, failed,
died and unknown.
"""

import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dtrain.cluster.scheduler import queue_states
from dtrain.errors import UserError
from dtrain.runs import run_files
from dtrain.runs.run_files import find_runs
from dtrain.runtime.event_log import Event
from dtrain.runtime.logs import duration
from dtrain.runtime.tables import to_json

_SILENT_SECONDS = 1800  # after this long without news, a run on another node counts as dead
_HEADLINE_SCORES = ("top1", "mae")
_COLUMNS = ("run", "state", "job", "progress", "best", "time left", "restarts", "last error")
_ERROR_CHARACTERS = 160

Row = dict[str, Any]


def show_status(folder: str, as_json: bool) -> None:
    """Print a table of the runs in or below `folder`, or with `as_json` the list that `describe` returns."""
    root = Path(folder).expanduser()
    rows = describe(find_runs(root)) if root.is_dir() else []
    if not rows:
        raise UserError(f"There are no runs in {root}. Name the folder: dtrain status DIR.")
    if as_json:
        print(to_json(rows, indent=1))
    else:
        _print_table(rows, root)


def describe(folders: list[Path]) -> list[Row]:
    """One dict for each run's folder, as `dtrain status --json` prints it. SLURM is asked once for all of them."""
    runs = [_read_run(folder) for folder in folders]
    queue = queue_states([run.job for run in runs if run.job and not run.is_local])
    return [_row(run, _state(run, queue)) for run in runs]


def is_alive(pid: int) -> bool:
    """Whether the process `pid` on this machine is still running."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@dataclass(frozen=True)
class _Run:
    folder: Path
    summary: dict[str, Any]  # empty until the run has begun
    job: str | None  # SLURM's job id, or the process id of a --local job
    is_submitted: bool = False  # whether that job is one of `dtrain submit`'s
    is_local: bool = False
    job_has_begun: bool = True  # False while the summary is still that of a start before the submitted job
    job_error: str | None = None
    is_cancelled: bool = False  # by its event log, which SLURM's memory of the job does not outlast


def _read_run(folder: Path) -> _Run:
    summary = run_files.read_summary(folder)
    starts = summary.get("starts")
    events = run_files.read_events(folder)
    last_job = starts[-1].get("job") if starts else None
    started_by_hand = _Run(folder, summary, last_job, is_cancelled=_was_cancelled(last_job, events))
    submissions = [event for event in events if event["event"] == "submitted"]
    if not submissions:
        return started_by_hand

    job, is_local = submissions[-1]["job"], submissions[-1]["local"]
    has_begun = False
    failure = None
    for event in events[submissions[-1]["earlier_events"] :]:
        if event["event"] == "start" and event.get("job") != job and not is_local:
            return started_by_hand
        if event.get("job", job) != job and not is_local:  # an older job, which has lost the folder to this one
            continue
        if event["event"] in ("start", "job finished"):
            has_begun, failure = True, None
        # Of one start's errors the first counts. A later one may just say that the first rank has gone.
        elif event["event"] == "job failed" and (failure is None or event["restart"] > failure["restart"]):
            failure = event
    error = failure["error"] if failure else None
    return _Run(
        folder,
        summary,
        job,
        is_submitted=True,
        is_local=is_local,
        job_has_begun=has_begun,
        job_error=error,
        is_cancelled=_was_cancelled(job, events),
    )


def _was_cancelled(job: str | None, events: list[Event]) -> bool:
    """`scontrol requeue` can bring a cancelled job back, and it then has a later start."""
    kinds = [event["event"] for event in events if event.get("job") == job and event["event"] in ("start", "cancelled")]
    return kinds[-1:] == ["cancelled"]


def _state(run: _Run, queue: dict[str, str] | None) -> str:
    """The run's state, from the surest evidence there is. `queue` is None if SLURM did not answer."""
    recorded = run.summary.get("status", "running")
    if not run.job_has_begun:
        recorded = "running"  # as for a new run: nothing says yet how this job went
    job_state = queue.get(run.job) if queue and run.job else None
    if run_files.is_live(run.folder):
        return "finished" if recorded == "finished" else "running"
    if job_state == "CANCELLED" or (run.is_cancelled and job_state not in ("PENDING", "RUNNING")):
        has_ended_before = recorded == "finished" or (recorded == "failed" and not run.is_submitted)
        return recorded if has_ended_before else "cancelled"
    if run.job_error and job_state not in ("PENDING", "RUNNING"):  # in those it has been requeued
        return "failed"
    if run.is_local and recorded == "running" and is_alive(int(run.job or 0)):
        return "running"

    if job_state == "PENDING":
        return "queued"
    # A job that `dtrain submit` made does nothing but this run. The user's own job may go on to other work after it.
    job_is_on_this_run = recorded == "running" or (run.is_submitted and recorded != "finished")
    if job_state and job_is_on_this_run:
        return "running" if job_state == "RUNNING" else "queued"

    if recorded != "running":
        return recorded
    if run.job and queue is not None:  # its job has left the queue
        return "cancelled" if _has_never_started(run) else "died"
    if not run.summary or not run.job_has_begun or _may_be_running_elsewhere(run.summary):
        return "unknown"
    return "died"


def _has_never_started(run: _Run) -> bool:
    """SLURM opens a job's log as it starts the job. The logs of a sweep are beside its runs."""
    if run.job_has_begun or run.is_local:
        return False
    folder = run.folder.resolve()
    return not any(any(root.glob(f"slurm/{run.job}_*_log.out")) for root in (folder, folder.parent))


def _may_be_running_elsewhere(summary: dict[str, Any]) -> bool:
    """Some file systems keep locks per node, so a run on another node can be judged only by its last news."""
    on_this_node = socket.gethostname() in summary["starts"][-1]["hosts"]
    return not on_this_node and time.time() - summary["updated"] < _SILENT_SECONDS


def _row(run: _Run, state: str) -> Row:
    summary = run.summary
    seconds_left = 0
    if state != "finished":
        steps_left = summary.get("total_steps", 0) - summary.get("step", 0)
        seconds_left = steps_left * summary.get("step_seconds", 0)
    error = run.job_error
    if not error and run.job_has_begun:
        error = summary.get("error")
    if not error and state == "cancelled" and _has_never_started(run):
        error = "its job left the queue without starting"
    if not error and state == "died" and not run.job_has_begun:
        error = "its job ended before it began to train; see the job's log"
    if not error and state == "died":
        error = "it ended without saying why; see its log"
    return {
        "run": str(run.folder),
        "state": state,
        "job": run.job,
        "step": summary.get("step", 0),
        "total_steps": summary.get("total_steps"),
        "best": summary.get("best"),
        "best_by": summary.get("best_by"),
        "seconds_left": seconds_left or None,
        "restarts": max(0, len(summary.get("starts", ())) - 1),
        "error": error or None,
    }


def _print_table(rows: list[Row], root: Path) -> None:
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for row in rows:
        # As `Text`, so that rich does not read brackets in a name as markup.
        table.add_row(*(Text(cell) for cell in _cells(row, root)))
    console = Console()
    if not console.is_terminal:
        console = Console(width=1000)  # one line for each run, for grep
    console.print(table)


def _cells(row: Row, root: Path) -> list[str]:
    names_start_at = root.absolute().parent if row["run"] == str(root) else root
    error_on_one_line = " ".join((row["error"] or "").split())
    return [
        os.path.relpath(row["run"], names_start_at),
        row["state"],
        row["job"] or "",
        f"{row['step']}/{row['total_steps']}" if row["total_steps"] else "",
        _best_scores(row["best"] or {}, row["best_by"]),
        duration(row["seconds_left"]) if row["seconds_left"] else "",
        str(row["restarts"]),
        error_on_one_line[:_ERROR_CHARACTERS],
    ]


def _best_scores(best: dict[str, float | None], best_by: str | None) -> str:
    """The score that picked the best checkpoint, and then top-1 or MAE: "f1 71.20, top1 83.00"."""
    names = [name for name in _HEADLINE_SCORES if name != best_by]
    if best_by:
        names.insert(0, best_by)
    return ", ".join(f"{name} {_short(score)}" for name in names if (score := best.get(name)) is not None)


def _short(score: float) -> str:
    """Two decimals, or two significant digits of a score that those would show as 0."""
    return f"{score:.2g}" if 0 < abs(score) < 0.01 else f"{score:.2f}"
