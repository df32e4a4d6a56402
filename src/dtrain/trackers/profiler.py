"""`--profile`: a trace of a few steps."""

from pathlib import Path

import torch

from dtrain.runtime.logs import log
from dtrain.trackers.base import Tracker


class Profiler(Tracker):
    """It lets two steps pass, records three, and writes them to `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        steps = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
        self._profiler = torch.profiler.profile(schedule=steps, on_trace_ready=self._write)
        self._profiler.start()

    def _write(self, profiler: torch.profiler.profile) -> None:
        self._path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(self._path))
        log.info(f"Wrote {self._path}; open it in Perfetto or chrome://tracing.")

    def advance(self, step: int) -> None:
        self._profiler.step()

    def close(self) -> None:
        self._profiler.stop()
