"""The files of `dtrain eval`: each sample's prediction, and the task's tables and pictures."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dtrain.data.loading.prefetch import Prefetcher
from dtrain.engine.kept_samples import draw_mistakes
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.tables import to_csv
from dtrain.tasks import scored_samples
from dtrain.tasks.reports import draw_curves
from dtrain.tasks.scored_samples import ScoredSamples
from dtrain.trackers.tensorboard import TensorBoard

_EVENTS_SUFFIX = ".dtrain-eval"
_TABLES = ("predictions", "per_class", "per_target", "confusion", "mistakes")
_PICTURES = ("per_class", "confusion", "mistakes", "roc", "precision_recall")
FILES = (scored_samples.FILE_NAME, *(f"{name}.csv" for name in _TABLES), *(f"{name}.png" for name in _PICTURES))


def write_eval_files(
    folder: Path, samples: ScoredSamples, indices: np.ndarray, predictions: Sequence[Any], stream: Prefetcher
) -> None:
    """It replaces what an earlier evaluation left in `folder`. `stream` can read the images at `indices` again."""
    task, keys = samples.task, samples.keys.tolist()
    analysis = samples.analyse()

    with output(folder / "predictions.csv") as file:  # row by row, since a row of tags has a cell for each class
        file.write(to_csv([["key", "label", *task.prediction_row(predictions[0])]]))
        for key, label, prediction in zip(keys, samples.labels, predictions, strict=True):
            file.write(to_csv([[key, task.readable_label(label.tolist()), *task.prediction_row(prediction).values()]]))
    for name, table in analysis.tables.items():
        with output(folder / f"{name}.csv") as file:
            file.write(to_csv(table))

    with output(folder / scored_samples.FILE_NAME) as file:
        samples.save(file)

    drawn = dict(analysis.pictures)
    for name in ("mistakes", "roc", "precision_recall"):  # which not every evaluation has
        (folder / f"{name}.png").unlink(missing_ok=True)
    if samples.one_against_rest and samples.outputs is not None:
        drawn |= draw_curves(samples.one_against_rest, task.class_names)
    if analysis.mistakes:
        drawn["mistakes"] = draw_mistakes(analysis, indices, stream)
    _write_pictures(folder, drawn)
    tables = ", ".join(f"{name}.csv" for name in ("predictions", *analysis.tables))
    log.info(f"Wrote {tables} and {scored_samples.FILE_NAME} in {folder}")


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
