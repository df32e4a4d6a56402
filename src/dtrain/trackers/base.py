"""What a tracker is."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image


class Scalars(NamedTuple):
    """One report's numbers, by tags such as `train/loss`. They already cover all ranks."""

    step: int  # the steps done. At 0 a probe has been validated, and there are no training curves.
    epoch: int  # that of the last step, from 0
    values: dict[str, float]  # the training curves are averages since the last report
    epoch_averages: dict[str, float]  # the training curves again, over the epoch so far


class Tracker:
    """A tracker overrides what it has a use for. Only a rank that keeps the run's folder has any.

    A run that resumes from step N reports the later steps again. A tracker that stores its history therefore takes
    `first_step` when it is built, and drops whatever an earlier start reported from there on.
    """

    def log_config(self, text: str, settings: Mapping[str, Any], step: int) -> None:
        """The run's `config.toml` and its values. It is called once, at the run's first start."""

    def log_scalars(self, scalars: Scalars) -> None:
        """One report."""

    def log_test_scores(self, values: Mapping[str, float], step: int) -> None:
        """The `test/` tags, at the end of the run."""

    def log_picture(self, tag: str, picture: Image.Image, step: int) -> None:
        """An RGB picture."""

    def log_status(self, status: str) -> None:
        """How this start ends: "finished" or "interrupted". It is not called if the run fails."""

    def advance(self, step: int) -> None:
        """It is called after every step, so it must be quick."""

    def flush(self) -> None:
        """Make sure that all so far is stored. It is called before each checkpoint."""

    def close(self) -> None:
        """The last call, however the run ends."""


class Trackers(Tracker):
    """Several trackers as one. It is false if there are none."""

    def __init__(self, trackers: Sequence[Tracker] = ()) -> None:
        self._trackers = trackers

    def __len__(self) -> int:
        return len(self._trackers)

    def log_config(self, text: str, settings: Mapping[str, Any], step: int) -> None:
        for tracker in self._trackers:
            tracker.log_config(text, settings, step)

    def log_scalars(self, scalars: Scalars) -> None:
        for tracker in self._trackers:
            tracker.log_scalars(scalars)

    def log_test_scores(self, values: Mapping[str, float], step: int) -> None:
        for tracker in self._trackers:
            tracker.log_test_scores(values, step)

    def log_picture(self, tag: str, picture: Image.Image, step: int) -> None:
        for tracker in self._trackers:
            tracker.log_picture(tag, picture, step)

    def log_status(self, status: str) -> None:
        for tracker in self._trackers:
            tracker.log_status(status)

    def advance(self, step: int) -> None:
        for tracker in self._trackers:
            tracker.advance(step)

    def flush(self) -> None:
        for tracker in self._trackers:
            tracker.flush()

    def close(self) -> None:
        for tracker in self._trackers:
            with suppress(OSError):  # the run may be ending because the disk is full
                tracker.close()
