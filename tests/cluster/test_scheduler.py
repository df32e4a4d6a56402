"""SLURM's commands, when the job's stop signals reach them or they are missing."""

import os
import signal
from pathlib import Path

import pytest

from dtrain.cluster import scheduler
from dtrain.runtime.signals import SIGNALS


@pytest.fixture(params=SIGNALS, ids=lambda number: signal.Signals(number).name)
def signalled_scontrol(request, tmp_path, monkeypatch):
    """An `scontrol` that gets a stop signal before it answers, as it may from torchrun or from SLURM."""
    program = tmp_path / "scontrol"
    program.write_text(
        f'#!/bin/sh\nkill -{request.param:d} $$\necho "$@" >asked\nprintf "JobId=7\\n Reason=TimeLimit\\n"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def test_a_stop_signal_does_not_hide_why_the_job_is_stopping(signalled_scontrol):
    assert scheduler.job_fields("7") == {"Reason": "TimeLimit"}


def test_a_stop_signal_does_not_cut_a_requeue_short(signalled_scontrol):
    assert scheduler.requeue("7; touch $HOME") is None
    assert Path("asked").read_text() == "requeue 7; touch $HOME\n"


def test_a_missing_command_is_no_answer_and_a_refusal_that_names_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert scheduler.queue_states(["7"]) is None
    assert "scontrol" in scheduler.requeue("7")
