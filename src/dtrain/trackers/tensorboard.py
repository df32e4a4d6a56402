"""TensorBoard's event files, written directly: a writer thread could hang on a full disk."""

import io
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from dtrain.runtime.pictures import grid


class Board:
    def __init__(self, folder: Path, first_step: int, suffix: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # Files are read in the order of their names, which must hold even if this node's clock is behind.
        stamps = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*")]
        stamp = max([int(time.time())] + [int(earlier) + 1 for earlier in stamps if earlier.isdecimal()])
        self._file = (folder / f"events.out.tfevents.{stamp}.{socket.gethostname()}.{os.getpid()}{suffix}").open("wb")
        self._records = RecordWriter(self._file)
        self._write(file_version="brain.Event:2")
        # What `purge_step` writes. Readers skip the first such mark, so even a new run needs one.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def scalars(self, values: dict[str, float], step: int) -> None:
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=points))

    def describe(self, config_text: str, settings: dict[str, Any], step: int) -> None:
        """The config as text, and as a row of the HParams table. Once: at the run's first start."""
        indented = "".join(f"    {line}\n" for line in config_text.splitlines())  # a code block in Markdown
        self._write(step=step, summary=summary.text("config", indented))
        plain = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        # No experiment summary: without one, TensorBoard makes the columns from all the runs it finds.
        self._write(step=step, summary=summary.hparams(plain, {})[1])

    def picture(self, tag: str, picture: Any, step: int) -> None:
        file = io.BytesIO()
        picture.save(file, "PNG")
        image = Summary.Image(
            height=picture.height, width=picture.width, colorspace=3, encoded_image_string=file.getvalue()
        )
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def grid(self, tag: str, images: torch.Tensor, captions: Sequence[str], step: int) -> None:
        self.picture(tag, grid(images, captions), step)

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
