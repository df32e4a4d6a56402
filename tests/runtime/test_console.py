"""A run whose console has gone."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
from support.consoles import open_full_disk, print_to
from support.runs import saved, started, summary, tiny_flags

pytestmark = pytest.mark.processes

CALLBACK = """
import os, signal, sys

def lose_console(report):
    if report.step == 3:
        os.close(int(os.environ["READER"]))
        print("to nobody", flush=True)
        print("to nobody", file=sys.stderr)
        signal.raise_signal({number})
"""


@pytest.mark.parametrize(
    ("open_console", "number", "status", "step"),
    [
        (os.pipe, 0, "finished", 6),
        (os.pipe, signal.SIGINT, "interrupted", 3),
        (os.openpty, signal.SIGHUP, "interrupted", 3),
    ],
    ids=["head", "Ctrl-C and tee", "ssh"],
)
def test_a_console_that_has_gone_ends_neither_the_run_nor_its_save(open_console, number, status, step):
    Path("own.py").write_text(CALLBACK.format(number=int(number)))
    words = tiny_flags(callback="own.py:lose_console", steps=6, workers=0)
    with started(0, *words, set_up=partial(print_to, open_console), variables={"TERM": "xterm"}) as process:
        assert process.wait() == 0
    assert (summary()["status"], saved()["step"]) == (status, step)


def test_nor_does_a_full_disk_under_the_console():
    with started(0, *tiny_flags(steps=6, workers=0), set_up=partial(print_to, open_full_disk)) as process:
        assert process.wait() == 0
    assert "Finished at step 6" in Path("run/log.txt").read_text()
