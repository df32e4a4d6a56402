"""A shard's labels where each has several values: tags, a one-hot class, or several targets.

A shard is scanned by itself, so the tags that its samples list must be known beforehand, from `--classes`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtrain.data.sources import vector_labels
from dtrain.data.sources.shards.tar_fields import Fields, Members, label_value
from dtrain.data.sources.shards.tar_headers import Damage
from dtrain.data.sources.spelling import numeral
from dtrain.data.sources.vector_labels import Written
from dtrain.errors import UserError, abbreviate


def holds_vector(descriptor: int, key: str, members: Members, fields: Fields) -> bool:
    """Whether this sample's label, and so those of its whole shard, are for `read_vectors`."""
    if isinstance(fields.label, tuple) or fields.reading.form == "tags":
        return True
    value = label_value(descriptor, key, members, fields.label)
    if not isinstance(value, list) or not all(isinstance(item, int | float) for item in value):
        return False
    # Without --task, a vector beside named classes is refused as a single label is read, with the flags to choose from.
    return len(value) > 1 and (fields.reading.form is not None or not fields.classes)


def read_vectors(descriptor: int, samples: dict[str, Members], fields: Fields, shard: str) -> np.ndarray:
    """The labels of `samples`, by their keys: int8 [N, K] of tags, float64 [N, K], or float64 [N] of classes."""
    written = [_written(descriptor, key, members, fields) for key, members in samples.items()]
    places: dict[Written, str] = {}
    for key, label in zip(samples, written, strict=True):
        places.setdefault(label, f"{key} in {shard}")

    if isinstance(fields.label, tuple):
        vectors = vector_labels.read_columns(places, fields.label, fields.reading)
    else:
        vectors = vector_labels.read_cells(places, fields.reading, fields.classes)
    rows = vectors.rows
    if vectors.lists_tags:
        rows = _by_class_list(rows, vectors.names or (), fields, shard)
    elif fields.reading.form == "class":
        rows = vector_labels.one_hot_classes(rows, list(places.values())).astype(np.float64)
    row_of = {label: row for row, label in enumerate(places)}
    return rows[[row_of[label] for label in written]]


def _written(descriptor: int, key: str, members: Members, fields: Fields) -> Written:
    if isinstance(fields.label, tuple):
        return tuple(_text(label_value(descriptor, key, members, name, may_be_null=True)) for name in fields.label)
    value = label_value(descriptor, key, members, fields.label)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise Damage(f"the label of the sample {key} is {value!r:.40}, which is no flat list")
    return tuple(map(_text, value)) if isinstance(value, list) else _text(value)


def _text(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _by_class_list(rows: np.ndarray, tags: Sequence[str], fields: Fields, shard: str) -> np.ndarray:
    """`rows`, which have a column for each of this shard's `tags`, with a column for each class instead."""
    if not fields.classes:
        raise UserError(
            f"The samples of {shard} list their tags, such as {abbreviate(map(repr, tags), 3)}. List every tag in "
            "--classes FILE; or, if they are class numbers, give --num-classes."
        )
    column_of_name = {name: column for column, name in enumerate(fields.classes)}
    column_of_number = {number: column_of_name[name] for name, number in fields.classes.items()}
    result = np.zeros((len(rows), len(column_of_name)), np.int8)
    for tag, has_it in zip(tags, rows.T, strict=True):
        number = numeral(tag)
        column = column_of_name.get(tag) if number is None else column_of_number.get(number)
        if column is None:
            raise UserError(
                f"{shard} has the tag {tag[:80]!r}, which is not among the classes {abbreviate(fields.classes)}. "
                "Correct --classes or --label-separator."
            )
        result[:, column] |= has_it
    return result
