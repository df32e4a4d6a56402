"""Finding out which rank a hung job is waiting for.

The first rank to notice the hang is its *reporter*. Every rank answers once, and only the reporter reads the answers,
so each rank makes the same few calls to the store however large the job is. The keys are:

    hang          "RANK TIME": the reporter, and when it noticed
    answers       a line from each rank: whether it is waiting for the others, and how many collectives it has launched
    answered      the number of those lines
    stack/RANK    where that rank's main thread is
    node/RANK     SLURM's name for that rank's node, set at the start because a stuck rank may not answer
"""

import gc
import json
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from dtrain.distributed import flight_record
from dtrain.runtime.logs import current_waits, progress_bar

_FRAMES_SHOWN = 12
_SECONDS_TO_RECORD = 2.0
_SECONDS_TO_ANSWER = 5.0
_POLL_SECONDS = 0.25
# A rank whose innermost frame is in one of these files is waiting for the others, so it is not the cause of a hang.
_WAITING_IN = ("torch/distributed/", "torch/nn/parallel/", "torch/autograd/graph", "dtrain/distributed/")
_NO_ANSWER = "  It does not answer: its process has not started or is stopped, or its node is gone.\n"


class Whereabouts(NamedTuple):
    """Where a thread is."""

    waits_for_ranks: bool
    text: str  # its stack, and what the process has said that it is waiting for


class Hang(NamedTuple):
    reporter: int
    records: Path | None  # the folder of the ranks' flight records


class Suspects(NamedTuple):
    """The ranks that hold the job up."""

    ranks: list[int]
    whereabouts: str  # of the first of them
    node: str  # of the first of them; empty if it is unknown, or if no rank stands out


class _Answer(NamedTuple):
    rank: int
    waits_for_ranks: bool
    collectives: int


def whereabouts_of(thread: int) -> Whereabouts:
    """`thread` is a `threading.get_ident()` of this process."""
    # Before Python 3.11.9, a collection that starts inside `_current_frames` can deadlock the interpreter.
    was_collecting = gc.isenabled()
    gc.disable()
    innermost = sys._current_frames()
    if was_collecting:
        gc.enable()
    frames = traceback.extract_stack(innermost[thread])
    lines = frames.format()[-_FRAMES_SHOWN:]
    lines += [f"It is waiting for {what}.\n" for what in current_waits()]
    waits_for_ranks = any(part in frames[-1].filename for part in _WAITING_IN)
    return Whereabouts(waits_for_ranks, "".join(lines).encode(errors="replace").decode())


def declare(store: dist.Store, rank: int, run_folder: Path | None) -> Hang:
    """Say that the job hangs, unless another rank has. Every rank gets the same reporter."""
    first = store.compare_set("hang", "", f"{rank} {datetime.now().astimezone():%Y%m%d-%H%M%S}")
    reporter, noticed_at = first.decode().split()
    return Hang(int(reporter), records=run_folder / "hangs" / noticed_at if run_folder else None)


def answer(store: dist.Store, rank: int, hang: Hang, whereabouts: Whereabouts) -> None:
    """Keep this rank's flight record, and tell the reporter where the rank is."""
    if hang.records:
        # In a thread, because the cause of the hang may be the GPU or the disk.
        recorder = threading.Thread(target=_record, args=(hang.records, rank), daemon=True)
        recorder.start()
        recorder.join(_SECONDS_TO_RECORD)
    own = _Answer(rank, whereabouts.waits_for_ranks, flight_record.collectives_launched())
    store.set(f"stack/{rank}", whereabouts.text)
    store.append("answers", json.dumps(own) + "\n")  # type: ignore[attr-defined]
    store.add("answered", 1)


def _record(folder: Path, rank: int) -> None:
    with suppress(OSError):
        flight_record.write(folder, rank)


def find_suspects(store: dist.Store, size: int) -> Suspects:
    """The reporter calls this after its own `answer`. It waits for those of the other ranks."""
    _wait_for_answers(store, size)
    answers = [_Answer(*json.loads(line)) for line in store.get("answers").splitlines()]

    silent = sorted(set(range(size)) - {one.rank for one in answers})
    if silent:
        return Suspects(silent, _NO_ANSWER, _node_of(store, silent[0]))

    # The suspects are the ranks that are not waiting for the others. If all are, the network hangs or they have
    # called different collectives.
    candidates = [one for one in answers if not one.waits_for_ranks] or answers
    # NCCL's collectives return at once, so a healthy rank may wait anywhere that reads from its GPU. But it has
    # launched the collective that the stuck rank has not, so those that have launched the fewest are to blame.
    fewest = min(one.collectives for one in candidates)
    ranks = sorted(one.rank for one in candidates if one.collectives == fewest)
    stands_out = len(ranks) < size or size == 1
    node = _node_of(store, ranks[0]) if stands_out else ""
    return Suspects(ranks, store.get(f"stack/{ranks[0]}").decode(), node)


def _wait_for_answers(store: dist.Store, size: int) -> None:
    """Wait for as long as answers come. A fixed time would blame the last ranks of a large job."""
    answered = 0
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    with progress_bar("Asking the ranks where they are", size) as advance:
        while answered < size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            answered_before, answered = answered, store.add("answered", 0)
            if answered > answered_before:
                deadline = time.monotonic() + _SECONDS_TO_ANSWER
                advance(answered - answered_before)  # or this rank's own watchdog might end it before it has reported


def _node_of(store: dist.Store, rank: int) -> str:
    if not store.check([f"node/{rank}"]):
        return ""
    return store.get(f"node/{rank}").decode()
