"""Seeing, from another thread, the slow work that cannot call `note_progress`: importing and compiling."""

import sys
import traceback
from contextlib import suppress
from types import FrameType

import psutil

# These are on a thread's stack while torch compiles a forward or a backward pass, and not while the result runs.
_COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")


class Activity:
    """Each method tells what has happened since its last call."""

    def __init__(self) -> None:
        self._modules = len(sys.modules)
        self._compiler_stacks: list[list[tuple[str, int]]] = []
        self._is_running: dict[int, bool] = {}  # by the id of each process that descends from this one

    def has_imported(self) -> bool:
        """Whether a module was imported. From a busy network file system, torch's compiler alone can take minutes."""
        before, self._modules = self._modules, len(sys.modules)
        return before != self._modules

    def has_compiled(self) -> bool:
        """Whether `torch.compile` has got further: in Python, or in the programs that it starts, such as g++."""
        before = self._compiler_stacks
        stacks = map(_lines_of, sys._current_frames().values())
        self._compiler_stacks = [stack for stack in stacks if any(file.endswith(_COMPILER_FILES) for file, _ in stack)]
        if not self._compiler_stacks:
            return False
        was_running, self._is_running = self._is_running, _which_descendants_run()
        if self._compiler_stacks != before or self._is_running.keys() != was_running.keys():
            return True
        # An idle worker wakes now and then, but is hardly caught at it twice in a row.
        return any(is_running and was_running[pid] for pid, is_running in self._is_running.items())


def _lines_of(innermost: FrameType) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(innermost)]


def _which_descendants_run() -> dict[int, bool]:
    """A process that waits for a core counts as running, so a crowded node does not look like a hang."""
    is_running = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            is_running[process.pid] = process.status() == psutil.STATUS_RUNNING
    return is_running
