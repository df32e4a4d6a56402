"""Seeing, from another thread, the slow work that cannot call `note_progress`: importing and compiling."""

import sys
import traceback
from contextlib import suppress
from types import FrameType

import psutil

# These are on a thread's stack while torch compiles a forward or a backward pass, and not while the result runs.
_COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")
_BUSY_CPU_SECONDS = 0.05  # between two looks; idle worker processes use less


class Activity:
    """Each method tells what has happened since its last call."""

    def __init__(self) -> None:
        self._modules = len(sys.modules)
        self._compiler_stacks: list[list[tuple[str, int]]] = []
        self._cpu_seconds = 0.0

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
        seconds_before, self._cpu_seconds = self._cpu_seconds, _cpu_seconds_of_descendants()
        return self._compiler_stacks != before or abs(self._cpu_seconds - seconds_before) > _BUSY_CPU_SECONDS


def _lines_of(innermost: FrameType) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(innermost)]


def _cpu_seconds_of_descendants() -> float:
    """Of those that live, so the sum falls when one ends."""
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system
    return seconds
