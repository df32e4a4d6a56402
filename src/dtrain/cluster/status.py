"""`dtrain status`. A summary can only say that a run was alive; its lock and the queue say whether it is."""

import os
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dtrain.cluster.scheduler import queue_states
from dtrain.errors import UserError
from dtrain.runs import run_files
from dtrain.runtime.logs import duration
from dtrain.runtime.tables import to_json

_DEPTH = 4
_SILENT_SECONDS = 1800


def find_runs(root: Path, depth: int = _DEPTH) -> list[Path]:
    if run_files.read_summary(root) or run_files.read_job(root):
        return [root]
    below = (
        sorted(path for path in root.iterdir() if path.is_dir() and os.access(path, os.R_OK | os.X_OK)) if depth else []
    )
    return [run for path in below for run in find_runs(path, depth - 1)]


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class _Run(NamedTuple):
    folder: Path
    summary: dict[str, Any]
    submitted: dict[str, Any]  # empty unless `dtrain submit` made the latest start
    job: str | None


def _read(folder: Path) -> _Run:
    summary, submitted = run_files.read_summary(folder), run_files.read_job(folder)
    start = (summary.get("starts") or [{}])[-1]
    started_since = submitted.get("submitted", 0) < summary.get("updated", 0)
    if started_since and start.get("job") != submitted.get("job") and not submitted.get("local"):
        submitted = {}
    return _Run(folder, summary, submitted, submitted.get("job") or start.get("job"))


def describe(folders: list[Path]) -> list[dict[str, Any]]:
    runs = list(map(_read, folders))
    queue = queue_states([run.job for run in runs if run.job and not run.submitted.get("local")])
    return [_row(run, _state(run, queue)) for run in runs]


def _state(run: _Run, queue: dict[str, str] | None) -> str:
    said, in_queue = run.summary.get("status", "running"), (queue or {}).get(run.job or "")
    if run_files.is_live(run.folder):
        return "finished" if said == "finished" else "running"
    if run.submitted.get("error"):
        return "failed"
    if run.submitted.get("local") and said == "running" and is_alive(int(run.job or 0)):
        return "running"
    # A job of the user's own may go on to other work after the run has ended.
    if in_queue == "PENDING" or (in_queue and said != "finished" and (run.submitted or said == "running")):
        return "running" if in_queue == "RUNNING" else "queued"
    if said != "running":
        return said
    if run.job and queue is not None:
        return "died"
    if not run.summary:
        return "unknown"
    # Some file systems keep locks per node, so from another node a run can only be timed.
    elsewhere = socket.gethostname() not in run.summary["starts"][-1]["hosts"]
    return "unknown" if elsewhere and time.time() - run.summary["updated"] < _SILENT_SECONDS else "died"


def _row(run: _Run, state: str) -> dict[str, Any]:
    summary = run.summary
    steps_left = summary.get("total_steps", 0) - summary.get("step", 0)
    error = run.submitted.get("error") or summary.get("error")
    return {
        "run": str(run.folder),
        "state": state,
        "job": run.job,
        "step": summary.get("step", 0),
        "total_steps": summary.get("total_steps"),
        "best": summary.get("best"),
        "seconds_left": (state != "finished" and steps_left * summary.get("step_seconds", 0)) or None,
        "restarts": max(0, len(summary.get("starts", ())) - 1),
        "error": error or ("it ended without saying why; see its log" if state == "died" else None),
    }


def show_status(folder: str, as_json: bool) -> None:
    root = Path(folder).expanduser()
    if not root.is_dir() or not (rows := describe(find_runs(root))):
        raise UserError(f"There are no runs in {root}. Name the folder: dtrain status DIR.")
    if as_json:
        return print(to_json(rows, indent=1))
    table = Table(
        "run", "state", "job", "progress", "best", "time left", "restarts", "last error", box=None, pad_edge=False
    )
    for row in rows:
        best = row["best"] or {}
        score = next((f"{name} {best[name]:.2f}" for name in ("top1", "mae") if best.get(name) is not None), "")
        cells = (
            os.path.relpath(row["run"], root.absolute().parent if row["run"] == str(root) else root),
            row["state"],
            row["job"] or "",
            f"{row['step']}/{row['total_steps']}" if row["total_steps"] else "",
            score,
            duration(row["seconds_left"]) if row["seconds_left"] else "",
            str(row["restarts"]),
            " ".join((row["error"] or "").split())[:160],
        )
        table.add_row(*map(Text, cells))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)
