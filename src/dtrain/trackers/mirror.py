"""Mirroring a run's reports to a tracking service, such as Weights & Biases, which may be slow or out of reach.

A thread does all the talking, so training never waits for the service and never sees its errors. A service cannot take
a step back, as `metrics.jsonl` does when a run resumes. So each time the thread connects, it asks for the last step
that the service has, and sends only the later ones. That one rule leaves out the steps that a resumed run does again,
and fills in those that an outage or a kill had left unsent.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from dtrain.runtime.logs import log
from dtrain.trackers.base import Scalars, Tracker

RETRY_SECONDS = 60.0
PATIENCE_SECONDS = 60.0  # how long a run that has ended waits for its last reports to go out


@dataclass(frozen=True)
class TrackedRun:
    """What a service is told about the run."""

    id: str  # the same at each start of the run
    folder: Path
    settings: Mapping[str, Any]  # without credentials


class Service(ABC):
    """One tracking service. Only one thread calls it, and any method may block or raise."""

    name: ClassVar[str]  # what `--tracker` takes, and the package to import

    def __init__(self, run: TrackedRun) -> None:
        self.run = run

    @abstractmethod
    def connect(self) -> int:
        """Find or create the tracked run, and return the last step that it has, or -1. Errors lead here too."""

    @abstractmethod
    def send_report(self, step: int, values: Mapping[str, float]) -> None:
        """One report, whose step is later than all before it."""

    @abstractmethod
    def send_test_scores(self, values: Mapping[str, float], step: int) -> None:
        """An earlier start may have sent these already."""

    @abstractmethod
    def send_picture(self, tag: str, picture: Image.Image, step: int) -> None:
        """An earlier start may have sent this already."""

    @abstractmethod
    def disconnect(self, status: str) -> None:
        """`status` is "finished", "interrupted" or "failed"."""


class Mirror(Tracker):
    """The tracker for one service. `earlier` holds the values that the run's earlier starts reported, by step."""

    def __init__(self, service: Service, earlier: Sequence[tuple[int, Mapping[str, float]]]) -> None:
        self._service = service
        self._unsent = deque(earlier)
        self._pictures: deque[Callable[[], None]] = deque()
        self._test_scores: Callable[[], None] | None = None
        self._status = "failed"  # unless the run gets as far as saying otherwise
        self._last_step: int | None = None  # that the service has; None without a connection
        self._is_failing = False
        self._has_news = threading.Event()
        self._is_closing = threading.Event()
        # A daemon, so that a service which never answers cannot keep the process alive.
        self._thread = threading.Thread(target=self._work, name=f"dtrain-{service.name}", daemon=True)
        self._thread.start()

    def log_scalars(self, scalars: Scalars) -> None:
        self._unsent.append((scalars.step, {"epoch": scalars.epoch, **scalars.values}))
        self._has_news.set()

    def log_picture(self, tag: str, picture: Image.Image, step: int) -> None:
        self._pictures.append(partial(self._service.send_picture, tag, picture, step))
        self._has_news.set()

    def log_test_scores(self, values: Mapping[str, float], step: int) -> None:
        self._test_scores = partial(self._service.send_test_scores, values, step)

    def log_status(self, status: str) -> None:
        self._status = status

    def close(self) -> None:
        self._is_closing.set()
        self._has_news.set()
        self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._warn("does not answer", "It may lack the last reports, which are in metrics.jsonl.")

    def _work(self) -> None:
        while not self._is_closing.is_set():
            self._has_news.clear()
            if not self._try(self._catch_up):
                self._is_closing.wait(RETRY_SECONDS)
            elif not self._is_closing.is_set():
                self._has_news.wait()
        if not self._try(self._finish):
            self._warn("is incomplete", "Every report is in metrics.jsonl.")

    def _catch_up(self) -> None:
        if self._last_step is None:
            self._last_step = self._service.connect()
        while self._pictures or self._unsent:
            if self._pictures:
                self._send_picture()
                continue
            step, values = self._unsent[0]
            if step > self._last_step:
                self._service.send_report(step, values)
                self._last_step = step
            self._unsent.popleft()

    def _send_picture(self) -> None:
        """It gets one try. A service may keep files in another store, whose failure must not hold up the numbers."""
        try:
            self._pictures.popleft()()
        except Exception as error:
            self._warn(f"did not take a picture ({_in_words(error)})", "Training goes on.")

    def _finish(self) -> None:
        self._catch_up()
        if self._test_scores:
            self._test_scores()
        self._service.disconnect(self._status)

    def _try(self, action: Callable[[], None]) -> bool:
        """Whether `action` succeeded. Of several failures in a row, only the first gets a warning."""
        try:
            action()
        except Exception as error:
            if not self._is_failing:
                self._warn(f"failed ({_in_words(error)})", "Training is not affected.")
            self._is_failing = True
            self._last_step = None
            return False
        self._is_failing = False
        return True

    def _warn(self, what: str, consequence: str) -> None:
        log.warning(f"--tracker {self._service.name} {what}. {consequence}")


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:700]}"
