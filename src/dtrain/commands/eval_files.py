"""The files of `dtrain eval`: each sample's prediction, and the task's tables and pictures."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dtrain.config.values import height_width
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.runtime import pictures
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.tables import to_csv
from dtrain.tasks import scored_samples
from dtrain.tasks.scored_samples import ScoredSamples
from dtrain.tasks.threshold_curves import draw_curves
from dtrain.trackers.tensorboard import TensorBoard

_EVENTS_SUFFIX = ".dtrain-eval"


class Scored(NamedTuple):
    """One evaluated sample."""

    index_in_split: int
    key: str
    label: Any
    prediction: Any


def write_eval_files(folder: Path, samples: Sequence[Scored], arrays: ScoredSamples, stream: Prefetcher) -> None:
    """It replaces what an earlier evaluation left in `folder`. `stream` can read the samples' images again."""
    task = arrays.task
    indices, keys, labels, predictions = zip(*samples, strict=True)
    analysis = task.analyse(keys, np.array(labels), predictions)

    rows = [
        {"key": key, "label": task.readable_label(label), **task.prediction_row(prediction)}
        for _, key, label, prediction in samples
    ]
    tables: dict[str, list[Sequence[Any]]] = {
        "predictions": [list(rows[0]), *(list(row.values()) for row in rows)],
        **analysis.tables,
    }
    for name, table in tables.items():
        with output(folder / f"{name}.csv") as file:
            file.write(to_csv(table))

    with output(folder / scored_samples.FILE_NAME) as file:
        arrays.save(file)

    drawn = dict(analysis.pictures)
    for name in ("mistakes", "roc", "precision_recall"):  # which not every evaluation has
        (folder / f"{name}.png").unlink(missing_ok=True)
    if arrays.one_against_rest:
        drawn |= draw_curves(arrays.one_against_rest, task.class_names)
    if analysis.mistakes:
        images = _read_images(stream, [indices[row] for row in analysis.mistakes])
        drawn["mistakes"] = pictures.grid(images, list(analysis.mistakes.values()))
    _write_pictures(folder, drawn)
    log.info(f"Wrote {', '.join(f'{name}.csv' for name in tables)} and {scored_samples.FILE_NAME} in {folder}")


def _write_pictures(folder: Path, drawn: dict[str, Image.Image]) -> None:
    """As PNG files, and for TensorBoard."""
    for earlier in folder.glob(f"events.out.tfevents.*{_EVENTS_SUFFIX}"):
        earlier.unlink()
    if not drawn:
        return
    with closing(TensorBoard(folder, 0, _EVENTS_SUFFIX)) as board:
        for name, picture in drawn.items():
            board.log_picture(f"eval/{name}", picture, 0)
            with output(folder / f"{name}.png") as file:
                picture.save(file, "PNG")


def _read_images(stream: Prefetcher, indices: list[int]) -> torch.Tensor:
    """uint8 [N, C, H, W], as the model got them."""
    pipeline = stream.loader.pipeline
    pixels = np.empty((len(indices), *height_width(pipeline.config.eval_image_size), pipeline.channels), np.uint8)
    for index, draws, out in zip(indices, pipeline.draw(0, np.array(indices)), pixels, strict=True):
        images, _ = stream.source.read(index)
        pipeline.render(images, draws, out)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)
