"""An event log: a file of JSON objects, one a line, to which processes on several nodes append.

Each object says under `event` what happened, and under `time` when. `runs/run_files.py` lists the kinds.
"""

import fcntl
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def event(kind: str, /, **facts: Any) -> Event:
    """Something that has happened just now."""
    return {"event": kind, "time": datetime.now(UTC).isoformat(timespec="seconds"), **facts}


def append(path: Path, events: Sequence[Event]) -> None:
    """Add `events` to the log, and wait for the disk, so that they survive a crash of the machine."""
    lines = "".join(f"{json.dumps(one)}\n" for one in events).encode()
    with path.open("a+b") as file:
        with suppress(OSError):  # NFS appends in one piece only under a lock, and some file systems have no locks
            fcntl.lockf(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # a writer was killed in the middle of a line
            lines = b"\n" + lines
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[Event]:
    """The events in the log, oldest first, without any damaged line. A log that cannot be read has none."""
    try:
        lines = path.read_bytes().splitlines()
    except OSError:
        return []
    events = []
    for line in lines:
        with suppress(ValueError):
            one = json.loads(line)
            if isinstance(one, dict) and "event" in one:
                events.append(one)
    return events
