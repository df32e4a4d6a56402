"""Progress bars: what they show, and that they count as progress wherever they are opened."""

import os
import re
import sys
import threading

import pytest

from dtrain.runtime import logs
from dtrain.runtime.logs import last_progress, progress_bar, track


@pytest.fixture
def at_once(monkeypatch):
    for name in ("_HIDDEN_SECONDS", "_REDRAW_SECONDS", "_PLAIN_LINE_SECONDS"):
        monkeypatch.setattr(logs, name, -1.0)


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def in_a_fork(work):
    child = os.fork()
    if child == 0:
        try:
            work()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


@pytest.mark.parametrize("elsewhere", [in_a_thread, in_a_fork])
def test_a_bar_in_a_thread_or_a_worker_is_progress_and_says_nothing(elsewhere, at_once, capfd):
    before = last_progress()
    elsewhere(lambda: list(track(range(3), 3, "Fetching")))
    assert last_progress() > before
    assert capfd.readouterr() == ("", "")


def test_a_log_gets_plain_lines(at_once, logged):
    with progress_bar("Reading", 2000) as advance:
        advance(1500)
    assert logged() == "Reading: 1,500 of 2,000"


def test_nested_bars_share_the_terminal_and_give_it_back(at_once, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(logs, "on_terminal", lambda: True)
    streams = sys.stdout, sys.stderr
    for _ in track(range(2), 2, "Outer [red]"):
        list(track(range(3), 3, "Inner"))
    assert (sys.stdout, sys.stderr) == streams
    assert re.search(r"Outer \[red\].*1 of 2.*\nInner", "".join(capsys.readouterr()))
