"""`metrics.jsonl`: a JSON object for each report, and no step twice."""

import json
import math
from contextlib import suppress
from pathlib import Path

from dtrain.runtime.files import atomic
from dtrain.runtime.tables import to_json
from dtrain.trackers.base import Scalars, Tracker


class MetricsFile(Tracker):
    def __init__(self, path: Path, first_step: int) -> None:
        self._path = path
        lines = path.read_bytes().splitlines() if path.exists() else []
        with atomic(path) as file:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):  # a kill can leave half a line
                    if json.loads(line)["step"] < first_step:
                        file.write(line + b"\n")

    def reports(self) -> list[tuple[int, dict[str, float]]]:
        """The step and the values of each report so far. JSON has null for a number that is not finite."""
        reports = []
        for line in self._path.read_bytes().splitlines():
            values = {tag: math.nan if value is None else value for tag, value in json.loads(line).items()}
            reports.append((int(values.pop("step")), values))
        return reports

    def log_scalars(self, scalars: Scalars) -> None:
        with self._path.open("a") as file:
            file.write(to_json({"step": scalars.step, "epoch": scalars.epoch} | scalars.values) + "\n")
