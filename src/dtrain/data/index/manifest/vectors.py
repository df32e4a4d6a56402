"""A manifest's labels where each has several values: tags, a one-hot class, or several targets."""

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.labels import LabelForm
from dtrain.data.index import vector_labels
from dtrain.data.index.archive.path import ArchivePath
from dtrain.data.index.archive.source import image_files
from dtrain.data.index.class_list import class_list_of
from dtrain.data.index.manifest.samples import SampleList
from dtrain.data.index.vector_labels import LabelReading, Vectors, Written
from dtrain.data.sources.base import Source
from dtrain.errors import UserError
from dtrain.runtime.logs import log


def are_vectors(samples: SampleList, form: LabelForm | None) -> bool:
    """Whether the labels of `samples` are for `sources_with_vectors`. The others are one class or one number."""
    if not samples.label_titles:
        return False
    if len(samples.label_titles) > 1 or form == "tags":
        return True
    first = vector_labels.as_list(next(iter(samples.label_places)))
    return form == "numbers" and isinstance(first, tuple) and len(first) > 1


def sources_with_vectors(
    samples: SampleList, root: str | ArchivePath, config: DataConfig, name: str
) -> dict[str, Source]:
    """A source for each split of `samples`. `name` is the manifest's path."""
    places = {label: f"{name}, {place}" for label, place in samples.label_places.items()}
    vectors = _read(places, samples.label_titles, config)
    log.info(f"{name}: the labels are read as {vectors.how}.")
    if not vectors.rows.size:
        raise UserError(f"{name}: no image has a tag. Name the column of tags with --label-field.")
    labels, form = vectors.rows, config.label_form
    if form is None and not vector_labels.are_marks(labels).all():
        form = "numbers"
    if form in ("class", None):
        labels = vector_labels.as_classes(labels, form, list(places.values()).__getitem__)

    row_of = {label: row for row, label in enumerate(places)}
    sources: dict[str, Source] = {}
    for split in samples.splits():
        rows = np.array([row_of[label] for label in samples.labels(split)])
        vector_labels.check_size(len(rows), vectors.rows.shape[1], name)
        sources[split] = image_files(root, samples.paths(split), labels[rows], vectors.names)
        sources[split].label_form = None if form == "class" else form
        sources[split].lists_tags = vectors.lists_tags
    return sources


def _read(places: dict[Written, str], titles: list[str], config: DataConfig) -> Vectors:
    reading = LabelReading.of(config)
    if len(titles) > 1:
        return vector_labels.read_columns(places, titles, reading)
    listed = class_list_of(config)
    cells = [label for label in places if isinstance(label, str)]
    is_one_tags_column = len(cells) == len(places) and any(cells) and all(map(vector_labels.is_mark, cells))
    if is_one_tags_column and not config.label_separator:
        return vector_labels.read_columns({(cell,): places[cell] for cell in cells}, titles, reading)
    return vector_labels.read_cells(places, reading, set(listed.names) if listed else ())
