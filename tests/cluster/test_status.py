"""`dtrain status`, on summaries and events that are written here."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dtrain.cli import main
from dtrain.cluster.status import describe
from dtrain.runs import run_files
from dtrain.runtime import event_log


def write_run(**fields):
    start = {"hosts": [socket.gethostname()], "job": None}
    summary = {"status": "finished", "step": 4, "total_steps": 4, "updated": time.time(), "starts": [start]}
    Path("run").mkdir()
    Path("run/summary.json").write_text(json.dumps(summary | fields))


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"best_by": "f1", "best": {"top1": 83, "f1": 71.2}}, "f1 71.20, top1 83.00"),
        ({"best_by": "top1", "best": {"top1": 83, "f1": 71.2}}, "top1 83.00"),
        ({"best_by": "r2", "best": {"mae": 1.5, "r2": 0.25}}, "r2 0.25, mae 1.50"),
        ({"best_by": "[red]own", "best": {"[red]own": 2}}, "[red]own 2.00"),
        ({"best_by": "auroc", "best": {"top1": 83, "auroc": None}}, "top1 83.00"),
        ({"best_by": "f1", "best": None}, ""),
        ({"best": {"loss": 0.5, "top1": 83}}, "top1 83.00"),
        ({"best": {"loss": 0.5, "mae": 1.5}}, "mae 1.50"),
    ],
)
def test_the_table_shows_the_score_that_picks_the_best_checkpoint(capsys, fields, shown):
    write_run(**fields)
    main.run(["status", "run"])
    row = capsys.readouterr().out.splitlines()[1]
    assert row.split() == ["run", "finished", "4/4", *shown.split(), "0"]


@pytest.mark.parametrize(("fields", "expected"), [({"best_by": "f1"}, "f1"), ({}, None)])
def test_the_json_names_that_score(capsys, fields, expected):
    write_run(**fields)
    main.run(["status", "run", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["best_by"] == expected


@pytest.mark.parametrize(
    ("host", "silent_seconds", "state"),
    [(socket.gethostname(), 0, "died"), ("another-node", 0, "unknown"), ("another-node", 7200, "died")],
    ids=["here", "elsewhere", "elsewhere and silent"],
)
def test_a_running_run_without_a_lock_is_dead_unless_it_may_be_on_another_node(host, silent_seconds, state):
    write_run(status="running", starts=[{"hosts": [host]}], updated=time.time() - silent_seconds)
    assert describe([Path("run")])[0]["state"] == state


@pytest.mark.processes
def test_status_imports_no_torch():
    write_run()
    words = [sys.executable, "-X", "importtime", "-m", "dtrain", "status", "run"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "dtrain.cluster.status" in done.stderr
    assert "torch" not in done.stderr


START = {"event": "start", "job": "7"}
BY_HAND = {"event": "start", "job": None}
CANCELLED = {"event": "cancelled", "job": "7"}
DONE = {"event": "job finished"}


def failed(error, restart=0):
    return {"event": "job failed", "error": error, "restart": restart}


@pytest.mark.parametrize(
    ("events", "in_queue", "state", "error"),
    [
        ([], {"7": "PENDING"}, "queued", None),
        ([], {}, "died", "its job ended before it began to train; see the job's log"),
        ([], {"7": "CANCELLED"}, "cancelled", None),
        ([CANCELLED], {}, "cancelled", None),
        ([CANCELLED], {"7": "PENDING"}, "queued", None),
        ([START, CANCELLED], {"7": "CANCELLED"}, "finished", None),
        ([DONE], {}, "finished", None),
        ([START], {}, "finished", None),
        ([START, failed("first"), failed("Another rank died.")], {}, "failed", "first"),
        ([failed("Another rank died."), failed("later", restart=1)], {}, "failed", "later"),
        ([failed("Another rank died.")], {"7": "PENDING"}, "queued", "Another rank died."),
        ([failed("Another rank died."), START], {}, "finished", None),
        ([failed("first"), BY_HAND], {}, "finished", None),
        ([START, failed("Its folder was taken over.") | {"job": "6"}], {}, "finished", None),
    ],
)
@pytest.mark.parametrize("is_quicker_than_submit", [False, True])
def test_a_job_for_a_finished_run_is_judged_by_its_own_events(
    events, in_queue, state, error, is_quicker_than_submit, monkeypatch
):
    monkeypatch.setattr("dtrain.cluster.status.queue_states", lambda jobs: in_queue)
    write_run()
    Path("run/slurm").mkdir()
    Path("run/slurm/7_0_log.out").touch()
    earlier = [BY_HAND, failed("an earlier job's")]
    submitted = {"event": "submitted", "job": "7", "local": False, "earlier_events": len(earlier)}
    later = [*events, submitted] if is_quicker_than_submit else [submitted, *events]
    event_log.append(Path("run", run_files.EVENTS), [*earlier, *later])
    (row,) = describe([Path("run")])
    assert (row["state"], row["error"]) == (state, error)


@pytest.mark.parametrize(("job", "state"), [("7_1", "cancelled"), ("7_10", "died")])
def test_a_job_that_has_left_the_queue_without_a_log_was_cancelled(job, state, monkeypatch):
    monkeypatch.setattr("dtrain.cluster.status.queue_states", lambda jobs: {})
    Path("slurm").mkdir()
    Path("slurm/7_10_0_log.out").touch()
    Path("seed=0").mkdir()
    run_files.record(Path("seed=0"), "submitted", job=job, local=False, earlier_events=0)
    (row,) = describe([Path("seed=0")])
    assert row["state"] == state
    assert ("log" in row["error"]) == (state == "died")


@pytest.mark.parametrize(("error_age", "state"), [(60, "finished"), (-60, "failed")])
def test_an_older_jobs_error_counts_only_until_a_later_start_gets_further(error_age, state):
    write_run()
    Path("run/job.json").write_text(json.dumps({"job": "1", "local": True, "submitted": 0}))
    Path("run/job-error.txt").write_text("Another rank died.")
    written = time.time() - error_age
    os.utime("run/job-error.txt", (written, written))
    assert describe([Path("run")])[0]["state"] == state
    run_files.record(Path("run"), "saved")  # from here on, the log stands for the old files
    Path("run/job.json").unlink()
    assert describe([Path("run")])[0]["state"] == state
