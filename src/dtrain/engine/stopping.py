"""Agreeing on whether to go on, to save or to stop.

A signal reaches the ranks at different moments, or reaches only one, and their clocks differ. A rank that acted on its
own would leave the others waiting in the next all-reduce. So each only raises a flag, and before every batch the ranks
all-reduce their flags and act together. That is a few small messages between the hosts (`distributed/tree.py`), during
which a GPU goes on with the work that is queued on it.

One flag says that a rank still waits for its data. No rank begins a step until all have theirs, because once one is
inside the gradients' all-reduce, only the others' gradients can get it out. Until then the state is whole, and can be
saved, however slow or broken the storage is.
"""

import math
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from dtrain.config import RunConfig
from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.distributed import failures
from dtrain.distributed.world import World
from dtrain.errors import PeerFailed
from dtrain.runtime.signals import StopFlag

TIME_BUDGET = "the time budget"
_OUT_OF_TIME = 1000  # stands for the time budget among the signals' numbers
_POLL_SECONDS = 1.0  # how long a rank waits for its data before it asks the others again
_LONG_WAIT_POLLS = 10


class Interrupted(Exception):
    """The ranks have agreed to stop."""


class Flags(NamedTuple):
    """What a rank has noticed. All-reduced by their maximum, they say what any rank has."""

    stop_code: int = 0  # a signal's number, or `_OUT_OF_TIME`
    save_is_due: int = False
    is_waiting: int = False
    has_failed: int = False  # to fetch its batch
    has_bad_samples: int = False


class Coordinator:
    """Fetches the batches of all ranks in step, and keeps what they have agreed.

    Attributes:
        flags: The latest, which are the same on every rank.
        stop_reason: A signal's name or `TIME_BUDGET`, once the ranks have agreed to stop.
        waited: The seconds that this rank waited for its own part of the latest batch.
    """

    def __init__(self, config: RunConfig, world: World, signals: StopFlag, started_at: float) -> None:
        self.flags = Flags()
        self.stop_reason: str | None = None
        self.waited = 0.0
        self._world = world
        self._signals = signals
        self._deadline = started_at + (config.time_budget or math.inf)
        self._save_interval = config.checkpoint_interval or math.inf
        self._saved_at = time.monotonic()

    def note_save(self) -> None:
        self._saved_at = time.monotonic()

    def fetch(
        self,
        stream: Prefetcher,
        step: int | None,
        mind_time_budget: bool,
        while_stalled: Callable[[], None] = lambda: None,
    ) -> Batch | None:
        """Every rank must call this. It returns the batch of `step` once all ranks have theirs, or raises on all.

        Args:
            stream: This rank's part of the data.
            step: None on a rank that has no batch left to fetch, and only goes along with the others.
            mind_time_budget: Whether that is a reason to stop.
            while_stalled: All ranks call it together, again and again, once the wait has become long.

        Raises:
            Interrupted: If any rank was told to stop.
            PeerFailed: If another rank cannot get its batch. That rank raises the stream's own error.
        """
        began_at = time.monotonic()
        batch, error = None, None
        polls = 0
        while True:
            if step is not None and batch is None:
                try:
                    batch = stream.get(step) if stream.wait(step, _POLL_SECONDS) else None
                except Exception as raised:  # the others must learn of it before this rank leaves
                    error = raised
                self.waited = time.monotonic() - began_at

            own_flags = Flags(
                stop_code=self._stop_code(mind_time_budget),
                save_is_due=time.monotonic() - self._saved_at > self._save_interval,
                is_waiting=step is not None and batch is None,
                has_failed=error is not None,
                has_bad_samples=batch is not None and bool(batch.bad),
            )
            self.flags = Flags(*self._world.all_reduce_max(*own_flags))

            if self.flags.stop_code:
                self.stop_reason = _reason(self.flags.stop_code)
                raise Interrupted
            if self.flags.has_failed:
                source, _ = self._world.argmax(error is not None)
                message = self._world.broadcast(error and failures.describe(failures.explain(error)), source)
                raise error or PeerFailed(message)
            if not self.flags.is_waiting:
                return batch
            polls += 1
            if polls >= _LONG_WAIT_POLLS:
                while_stalled()

    def _stop_code(self, mind_time_budget: bool) -> int:
        if self._signals.signal_number:
            return self._signals.signal_number
        return _OUT_OF_TIME if mind_time_budget and time.monotonic() > self._deadline else 0


def _reason(stop_code: int) -> str:
    return TIME_BUDGET if stop_code == _OUT_OF_TIME else signal.Signals(stop_code).name
