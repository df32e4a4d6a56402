"""Keeping `summary.json` up to date while a run trains."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtrain.runs.run_files import write_summary


class SummaryFile:
    """The summary of the run in `folder`. On a rank that keeps no folder, `folder` is None and nothing is written."""

    def __init__(self, folder: Path | None, fields: dict[str, Any]) -> None:
        self._folder = folder
        self._fields = fields
        self.update()

    def update(self, **changes: Any) -> None:
        self._fields |= changes | {"updated": round(time.time(), 1)}
        if self._folder:
            write_summary(self._folder, self._fields)

    def record_failure(self, message: str) -> None:
        with suppress(OSError):  # the failure may be a full disk
            self.update(status="failed", error=message)
