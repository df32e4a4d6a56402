"""What `dtrain predict --embeddings` gives: each image's vector, with its label if the data has labels."""

import posixpath
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from dtrain.config.labels import UNKNOWN
from dtrain.data.sources.base import Source
from dtrain.data.sources.view import View
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import Dataset, open_dataset
from dtrain.runs.inference_setup import TrainedWeights
from dtrain.runtime.logs import log, quiet
from dtrain.runtime.tables import to_csv, to_json
from dtrain.tasks import Task


@dataclass(frozen=True)
class Embeddings:
    """Each array has a row for each image.

    Attributes:
        keys: The images' names.
        vectors: float32 [N, D].
        labels: Class numbers, tags or targets; None if the data has none. One that is missing is -1, or a NaN target.
        task: What the labels mean, if there are any.
    """

    keys: list[str]
    vectors: np.ndarray
    labels: np.ndarray | None
    task: Task | None

    def to_python(self) -> dict[str, Any]:
        """The arrays of an .npz file."""
        arrays = {"keys": np.array(self.keys), "embeddings": self.vectors}
        if self.task and self.labels is not None:
            arrays |= {"labels": self.labels, "classes": np.array(self.task.class_names, str)}
        return arrays

    def write(self, file: BinaryIO, format: str) -> None:
        if format == "npz":
            np.savez(file, **self.to_python())
            return
        for row, key in enumerate(self.keys):
            named = {"key": key} | self._label(row)
            numbers = [float(text) for text in self.vectors[row].astype(str)]  # the fewest digits for this float32
            if format == "jsonl":
                file.write(to_json(named | {"embedding": numbers}).encode() + b"\n")
                continue
            if row == 0:
                file.write(to_csv([[*named, *(f"embedding_{place}" for place in range(len(numbers)))]]))
            file.write(to_csv([[*named.values(), *numbers]]))

    def _label(self, row: int) -> dict[str, Any]:
        if self.task is None or self.labels is None:
            return {}
        label = self.labels[row]
        is_missing = np.array_equal(label, np.full_like(label, _missing(self.task)), equal_nan=True)
        return {"label": None if is_missing else self.task.readable_label(label.tolist())}


def _missing(task: Task) -> float:
    return np.nan if task.label_form == "numbers" else UNKNOWN


class Labelled(NamedTuple):
    """Images, and the way to their labels."""

    source: Source
    task: Task | None = None  # None if there are no labels
    table: np.ndarray | None = None  # a label for each sample of `source`, if those that it gives are not the ones

    def labels(self, indices: np.ndarray, read: torch.Tensor) -> np.ndarray | None:
        """Those of a batch, whose samples were `read` with some labels."""
        if self.task is None:
            return None
        labels = read if self.table is None else torch.from_numpy(self.table[indices])
        return self.task.kept_labels(labels.to(self.task.label_dtype))

    def subset(self, rows: np.ndarray) -> "Labelled":
        return Labelled(View(self.source, rows), self.task, None if self.table is None else self.table[rows])


def with_labels(images: Source, trained: TrainedWeights, world: World) -> Labelled:
    """Every rank must call this. It finds the labels of `images`, which were opened without, so that none is lost."""
    dataset = _open_with_labels(trained, world)
    if dataset is None:
        return Labelled(images)
    for source in dataset.given.values():
        if (source.name, len(source)) == (images.name, len(images)):
            return Labelled(source, dataset.task)

    # The data is divided, as a folder of splits is, or some of its images have no label.
    place_of = {images.key(index): index for index in range(len(images))}
    if len(place_of) < len(images) or not all(source.labels_at_hand for source in dataset.given.values()):
        log.info("The embeddings come without labels. Name one split of the data with --split.")
        return Labelled(images)
    table = np.full((len(images), *dataset.task.example_labels(1).shape[1:]), _missing(dataset.task))
    for source in dataset.given.values():
        folder = source.name.removeprefix(f"{images.name}/") if source.name.startswith(f"{images.name}/") else ""
        for index in range(len(source)):
            place = place_of.get(posixpath.join(folder, source.key(index)))
            if place is not None:
                table[place] = source.labels[index]
    return Labelled(images, dataset.task, table)


def _open_with_labels(trained: TrainedWeights, world: World) -> Dataset | None:
    """Numbered by the head if the data is known to have its classes, and otherwise by itself. Each rank tries alone."""
    as_trained = replace(trained.config, val_data=None, test_data=None, max_samples=None)
    of_the_head: dict[str, Any] = {
        name: None for name in ("task", "classes", "num_classes") if name not in trained.flags
    }
    by_itself = replace(as_trained, stored_class_list=None, **of_the_head)
    why_not: UserError | None = None
    for config, classes in ((as_trained, trained.weights.classes), (by_itself, None)):
        dataset = None
        try:
            with quiet():
                dataset = open_dataset(config, World(), trained.data, head_classes=classes)
        except UserError as error:
            why_not = why_not or error  # the first names what the run's own kind of labels lacks
        if dataset and config is as_trained and _may_have_other_classes(dataset):
            dataset = None
        if not world.any(dataset is None):
            return dataset
    log.info(f"The embeddings come without labels: {why_not}")
    return None


def _may_have_other_classes(dataset: Dataset) -> bool:
    """Labels that are not at hand have not been checked against the head."""
    return dataset.task.label_form == "class" and not all(source.labels_at_hand for source in dataset.given.values())
