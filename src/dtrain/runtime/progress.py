"""Telling slow work from a hang.

A job that makes no progress for `--hang-timeout` seconds is ended (see `distributed/watchdog.py`). A download or a
scan may rightly take longer than that, so such work calls `note_progress` each time that it gets a little further.
"""

import ctypes
import mmap
import time

# A process that is forked later shares this memory, so a loader worker's progress counts as its rank's.
_latest = ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))


def note_progress() -> None:
    """Say that slow work has got further: a chunk has arrived, say, or a folder has been listed.

    It takes well under a microsecond, and any thread or forked worker may call it. Don't call it for a retry or
    while merely waiting, or a wait that never ends would never be reported.
    """
    _latest.value = time.monotonic()


def last_progress() -> float:
    """The `time.monotonic()` of the latest `note_progress` in this process or one forked from it, or else 0."""
    return _latest.value
