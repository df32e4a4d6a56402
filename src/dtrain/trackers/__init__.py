"""Telling people how a run goes: on the terminal, in TensorBoard, and in the run's files."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dtrain.runs import run_files
from dtrain.runtime.files import atomic
from dtrain.runtime.logs import Formatter, log
from dtrain.trackers.console import Console
from dtrain.trackers.tensorboard import Board


class Reporter:
    """Does nothing: the reporter of every rank that keeps no folder."""

    def samples(self, images: torch.Tensor, captions: Sequence[str]) -> None: ...
    def advance(self, step: int) -> None: ...
    def report(self, step: int, values: dict[str, float], averages: dict[str, float]) -> None: ...
    def test(self, step: int, values: dict[str, float]) -> None: ...
    def summarise(self, **changes: Any) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...

    def fail(self, message: str) -> None:
        with suppress(OSError):  # the failure may be a full disk
            self.summarise(status="failed", error=message)


class Recorder(Reporter):
    def __init__(self, folder: Path, summary: dict[str, Any], first_step: int) -> None:
        """Whatever an earlier start reported from `first_step` on is about to be done again, and is dropped."""
        self._folder, self._summary = folder, summary
        self.summarise()
        _truncate(folder / "metrics.jsonl", first_step)
        self._board = Board(folder / "tensorboard", first_step)
        self._console = Console(summary["step"], summary["total_steps"], summary["steps_per_epoch"])
        self._log = logging.FileHandler(folder / "log.txt", encoding="utf-8")
        self._log.setFormatter(Formatter())
        log.addHandler(self._log)

    def begin(self, config_text: str, settings: dict[str, Any]) -> None:
        self._board.describe(config_text, settings, self._summary["step"])

    def samples(self, images: torch.Tensor, captions: Sequence[str]) -> None:
        self._board.grid("train/samples", images, captions, 0)

    def advance(self, step: int) -> None:
        self._console.advance(step)

    def report(self, step: int, values: dict[str, float], averages: dict[str, float]) -> None:
        epoch = (step - 1) // self._summary["steps_per_epoch"]
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(run_files.to_json({"step": step, "epoch": epoch} | values) + "\n")
        self._board.scalars(values, step)
        self._console.report(step, values, averages)

    def test(self, step: int, values: dict[str, float]) -> None:
        self._board.scalars({f"test/{name}": value for name, value in values.items()}, step)

    def summarise(self, **changes: Any) -> None:
        self._summary |= changes | {"updated": round(time.time(), 1)}
        run_files.write_summary(self._folder, self._summary)

    def flush(self) -> None:
        self._board.flush()

    def close(self) -> None:
        self._console.close()
        log.removeHandler(self._log)
        for output in (self._log, self._board):
            with suppress(OSError):
                output.close()


def _truncate(path: Path, first_step: int) -> None:
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):  # a kill can leave half a line
            kept += [line + b"\n"] * (json.loads(line)["step"] < first_step)
    with atomic(path) as file:
        file.writelines(kept)
