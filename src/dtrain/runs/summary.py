"""Keeping `summary.json` up to date while a run trains."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtrain.runs.run_files import update_history, write_summary


class SummaryFile:
    """The summary of the run in `folder`. On a rank that keeps no folder, `folder` is None and nothing is written."""

    def __init__(self, folder: Path | None, fields: dict[str, Any]) -> None:
        self._folder = folder
        self._fields = fields | {"updated": round(time.time(), 1)}
        if folder:
            # By the list of starts a restarted job knows that `--fresh` has acted already, so it must outlive a crash.
            update_history(folder, starts=fields["starts"])
            write_summary(folder, self._fields, durable=True)

    def update(self, **changes: Any) -> None:
        self._fields |= changes | {"updated": round(time.time(), 1)}
        if self._folder:
            write_summary(self._folder, self._fields)

    def record_failure(self, message: str) -> None:
        with suppress(OSError):  # the failure may be a full disk
            self.update(status="failed", error=message)
