"""Where a classifier goes wrong: by class, by pair of classes, and its most confident mistakes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain.config.values import height_width
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.runtime import pictures
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.tables import to_csv
from dtrain.trackers.tensorboard import Board

_SHOWN = 32


class Verdicts(NamedTuple):
    indices: np.ndarray
    labels: np.ndarray
    guesses: np.ndarray
    confidences: np.ndarray


def write_analysis(folder: Path, verdicts: Verdicts, stream: Prefetcher, classes: Sequence[str]) -> None:
    indices, labels, guesses, confidences = verdicts
    counts, correct = (np.bincount(part, minlength=len(classes)) for part in (labels, labels[labels == guesses]))
    wrong = np.flatnonzero(labels != guesses)
    worst = wrong[np.argsort(-confidences[wrong], kind="stable")][:_SHOWN]
    pairs = sorted(Counter(zip(labels.tolist(), guesses.tolist(), strict=True)).items())
    per_class = [
        (classes[n], counts[n], correct[n], round(100 * correct[n] / counts[n], 4))
        for n in counts.nonzero()[0].tolist()
    ]
    mistakes = [(stream.source.key(indices[n]), classes[labels[n]], classes[guesses[n]], confidences[n]) for n in worst]
    tables: dict[str, list[Any]] = {
        "per_class": [("class", "count", "correct", "top1"), *per_class],
        "confusion": [("true", "predicted", "count"), *((classes[a], classes[b], count) for (a, b), count in pairs)],
        "mistakes": [("key", "true", "predicted", "probability"), *mistakes],
    }
    drawn = {
        "per_class": pictures.bars([(name, top1) for name, _, _, top1 in sorted(per_class, key=lambda row: row[3])]),
        "confusion": pictures.confusion(labels, guesses, classes),
    }
    if mistakes:
        captions = [f"{true}\nas {guess} {chance:.0%}" for _, true, guess, chance in mistakes]
        drawn["mistakes"] = pictures.grid(_images(stream, indices[worst]), captions)
    for name, rows in tables.items():
        with output(folder / f"{name}.csv") as file:
            file.write(to_csv(rows))
    (folder / "mistakes.png").unlink(missing_ok=True)
    for earlier in folder.glob("events.out.tfevents.*.dtrain-eval"):
        earlier.unlink()
    board = Board(folder, 0, ".dtrain-eval")
    for name, picture in drawn.items():
        board.picture(f"eval/{name}", picture, 0)
        with output(folder / f"{name}.png") as file:
            picture.save(file, "PNG")
    board.close()
    log.info(f"Per-class accuracy, confusion and mistakes, as files and for TensorBoard: {folder}")


def _images(stream: Prefetcher, indices: np.ndarray) -> torch.Tensor:
    pipeline = stream.loader.pipeline
    pixels = np.empty((len(indices), *height_width(pipeline.config.eval_image_size), pipeline.channels), np.uint8)
    for index, draws, out in zip(indices.tolist(), pipeline.draw(0, indices), pixels, strict=True):
        pipeline.render(stream.source.read(index)[0], draws, out)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)
