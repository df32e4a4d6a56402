"""How `dtrain supervise` reads the end of a job. test_jobs.py has it requeue real ones."""

import errno
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.slurm import submit

from dtrain.cli import main
from dtrain.cluster import scheduler
from dtrain.cluster.supervise import _fault, _parse_ending
from dtrain.errors import UserError
from dtrain.runs import run_files
from dtrain.runtime import event_log
from dtrain.runtime.slurm_job import LOG_VARIABLE

KILLED = "srun: error: gpu07: task 12: Killed"
EXITED = "srun: error: gpu08: tasks 16-23,25: Exited with exit code 1"
OUT_OF_MEMORY = "srun: error: gpu07: task 12: Out Of Memory"
TORCHRUN_WARNED = "torch.distributed.elastic.multiprocessing.api.SignalException: Process 81 got signal: 12"
RUNNING = {"JobState": "RUNNING", "PreemptTime": "None"}


@pytest.mark.parametrize(
    ("note", "lines", "expected"),
    [
        ({}, [KILLED, EXITED], ("lost rank", "gpu07")),
        ({}, ["srun: error: gpu07: task 3: Segmentation fault (core dumped)"], ("lost rank", "gpu07")),
        ({"cause": "lost rank"}, [EXITED], ("lost rank", "")),
        ({"cause": "hang", "node": "gpu09"}, [EXITED, KILLED], ("hang", "gpu09")),
        ({"cause": "storage outage", "node": ""}, [EXITED, KILLED], ("storage outage", "")),
        ({"cause": "hardware fault", "node": "gpu09"}, [EXITED, KILLED], ("hardware fault", "gpu09")),
        ({}, [TORCHRUN_WARNED, EXITED], ("stop that was cut short", "")),
        ({}, ["srun: error: gpu07: task 0: User defined signal 2"], ("stop that was cut short", "")),
        ({}, [EXITED, KILLED], None),  # srun killed that task, after the others' error
        ({"cause": "error"}, [KILLED], None),
        ({"cause": "lost rank"}, [EXITED, OUT_OF_MEMORY], None),
    ],
)
def test_only_what_may_pass_is_a_fault(note, lines, expected):
    assert _fault(note, [_parse_ending(line) for line in lines]) == expected


@given(before=st.text(), node=st.from_regex(r"[a-z0-9.-]+", fullmatch=True), task=st.integers(0, 9999))
def test_a_report_is_found_behind_a_tasks_unfinished_line_and_other_text_is_none(before, node, task):
    assert _parse_ending(before) is None
    assert _parse_ending(f"{before}srun: error: {node}: task {task}: Killed") == (node, "Killed")


def test_it_is_refused_outside_a_job_and_without_its_folder(monkeypatch):
    with pytest.raises(UserError, match="in a SLURM batch script"):
        main.run(["supervise", "--", "true"])
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(UserError, match=r"--notes .*nowhere: no such folder"):
        main.run(["supervise", "--notes", "nowhere", "--", "true"])


def requeued_when(report, status, fields, monkeypatch, *flags):
    """The jobs that are requeued when job 7's ranks record `report` and exit, and SLURM shows `fields` for that job."""
    requeued = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(scheduler, "job_fields", lambda job: fields)
    monkeypatch.setattr(scheduler, "requeue", requeued.append)
    rank = f"""echo '{json.dumps({"job": "7"} | report)}' >> "${LOG_VARIABLE}"; exit {status}"""
    assert main.run(["supervise", *flags, "--", "sh", "-c", rank]) == status
    return requeued


def requeued_after(cause, fields, monkeypatch, *flags):
    return requeued_when({"event": "fault", "cause": cause, "node": ""}, 2, fields, monkeypatch, *flags)


def stopped(is_out_of_time, steps=5):
    return {"event": "stopped", "run": ".", "is_out_of_time": is_out_of_time, "steps": steps, "has_remote_data": False}


@pytest.mark.parametrize(
    ("is_out_of_time", "fields", "expected"),
    [
        (True, RUNNING, ["7"]),
        (False, {"JobState": "COMPLETING", "Reason": "TimeLimit"}, ["7"]),
        (False, RUNNING | {"PreemptTime": "2026-03-14T09:15:00"}, ["7"]),
        (False, RUNNING, []),
        (True, {"JobState": "COMPLETING", "Reason": "None"}, []),
    ],
    ids=["warned", "past the limit", "preempted", "killed by hand", "warned and then cancelled"],
)
@pytest.mark.parametrize("status", [0, 1])  # torchrun's is 1
def test_a_saved_run_is_requeued_if_slurm_stopped_it_and_uses_up_no_requeue(
    is_out_of_time, fields, expected, status, monkeypatch
):
    assert requeued_when(stopped(is_out_of_time), status, fields, monkeypatch, "--fault-requeues", "0") == expected


def test_a_start_that_took_no_step_in_its_time_is_the_last(monkeypatch):
    with pytest.raises(UserError, match="before its first step"):
        requeued_when(stopped(is_out_of_time=True, steps=0), 0, RUNNING, monkeypatch)
    assert "Raise --time" in run_files.read_events(Path())[-1]["error"]


@pytest.mark.parametrize(("restarts", "expected"), [("2", ["7"]), ("3", [])])
def test_a_job_whose_own_folder_is_out_of_reach_is_requeued_by_slurms_count(restarts, expected, monkeypatch):
    def stale(path, events):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(event_log, "append", stale)
    monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
    assert requeued_when({}, 1, RUNNING, monkeypatch) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"JobState": "RUNNING", "PreemptTime": "2026-03-14T09:15:00"}, ["7"]),
        ({"JobState": "RUNNING", "PreemptTime": "None"}, []),
        ({"JobState": "CANCELLED", "PreemptTime": "2026-03-14T09:15:00"}, []),
    ],
)
@pytest.mark.parametrize("cause", ["error", "lost rank"])
def test_with_no_requeue_left_only_a_job_that_is_being_preempted_is_requeued(cause, fields, expected, monkeypatch):
    assert requeued_after(cause, fields, monkeypatch, "--fault-requeues", "0") == expected


def test_an_error_is_not_requeued_though_requeues_are_left(monkeypatch):
    assert requeued_after("error", RUNNING, monkeypatch) == []


def test_a_log_that_jobs_and_their_starts_share_gives_each_its_own_fault_and_count(monkeypatch):
    run_files.record(Path(), "requeued", job="6")
    causes = ["error", "hang", "lost rank", "hang"]
    requeued = [requeued_after(cause, RUNNING, monkeypatch, "--fault-requeues", "2") for cause in causes]
    assert requeued == [[], ["7"], ["7"], []]


@pytest.mark.parametrize(
    ("words", "is_supervised"), [(["--fault-requeues", "0"], True), (["--sbatch", "no-requeue"], False)]
)
def test_every_job_that_can_be_requeued_is_supervised(words, is_supervised, capsys):
    submit("--dry-run", *words)
    assert ("dtrain supervise" in capsys.readouterr().out) == is_supervised
