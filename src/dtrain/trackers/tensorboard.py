"""TensorBoard's event files. They are written directly, because `SummaryWriter`'s thread can hang on a full disk."""

import io
import os
import socket
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from dtrain.trackers.base import Scalars, Tracker

_RGB = 3  # the colour space's number in an event file


class TensorBoard(Tracker):
    """Each start of a run writes a file of its own into `folder`, with a name that ends in `suffix`."""

    def __init__(self, folder: Path, first_step: int, suffix: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{_next_timestamp(folder)}.{socket.gethostname()}.{os.getpid()}{suffix}"
        self._file = (folder / name).open("wb")
        self._records = RecordWriter(self._file)
        self._write(file_version="brain.Event:2")
        # This is what `purge_step` writes: readers drop earlier files' events from that step on. They skip the first
        # such mark, so even a new run needs one.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def _write_scalars(self, values: Mapping[str, float], step: int) -> None:
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=points))

    def log_config(self, text: str, settings: Mapping[str, Any], step: int) -> None:
        self._write(step=step, summary=summary.text("config", textwrap.indent(text, "    ")))  # a Markdown code block
        plain = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        # Without the experiment's summary, TensorBoard makes the HParams columns from all the runs that it finds.
        _experiment, session_start, _session_end = summary.hparams(plain, {})
        self._write(step=step, summary=session_start)

    def log_scalars(self, scalars: Scalars) -> None:
        self._write_scalars(scalars.values, scalars.step)

    def log_test_scores(self, values: Mapping[str, float], step: int) -> None:
        self._write_scalars(values, step)

    def log_picture(self, tag: str, picture: Image.Image, step: int) -> None:
        png = io.BytesIO()
        picture.save(png, "PNG", compress_level=1)
        image = Summary.Image(
            height=picture.height, width=picture.width, colorspace=_RGB, encoded_image_string=png.getvalue()
        )
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _next_timestamp(folder: Path) -> int:
    """Files are read in the order of their names, which must hold even if this node's clock is behind."""
    stamps = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*")]
    return max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])
