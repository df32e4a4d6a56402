"""A shard's labels as an array: a number for each sample, or a vector.

A shard is scanned by itself, so the tags that its samples list must be known beforehand, from `--classes`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtrain.data.index import vector_labels
from dtrain.data.index.shards.tar_fields import Fields, Members, label_value, single_label
from dtrain.data.index.shards.tar_headers import Damage
from dtrain.data.index.spelling import numeral
from dtrain.data.index.vector_labels import Written
from dtrain.errors import UserError, abbreviate


def read_labels(descriptor: int, samples: dict[str, Members], fields: Fields, shard: str) -> np.ndarray:
    """The labels of `samples`, by their keys: float64 [N]; or for vectors float64 [N, K], and for tags int8 [N, K]."""
    if not fields.labelled or not samples:
        return np.zeros(len(samples))
    if len(fields.label) > 1:
        values: dict[str, Any] = {
            key: [label_value(descriptor, key, members, name, may_be_null=True) for name in fields.label]
            for key, members in samples.items()
        }
    else:
        wanted = fields.label[0] if fields.label else None
        values = {key: label_value(descriptor, key, members, wanted) for key, members in samples.items()}
        if fields.reading.form != "tags" and not _is_vector(next(iter(values.values()))):
            return np.array([single_label(value, key, fields.classes) for key, value in values.items()], np.float64)
    return _vectors({key: _written(value, key) for key, value in values.items()}, fields, shard)


def _is_vector(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(item, int | float) for item in value)


def _vectors(written: dict[str, Written], fields: Fields, shard: str) -> np.ndarray:
    places: dict[Written, str] = {}
    for key, label in written.items():
        places.setdefault(label, f"{key} in {shard}")
    if len(fields.label) > 1:
        vectors = vector_labels.read_columns(places, fields.label, fields.reading)
    else:
        vectors = vector_labels.read_cells(places, fields.reading, fields.classes)
    rows = vectors.rows
    if vectors.lists_tags:
        rows = _by_class_list(rows, vectors.names or (), fields, shard)
    row_of = {label: row for row, label in enumerate(places)}
    return rows[[row_of[label] for label in written.values()]]


def _written(value: Any, key: str) -> Written:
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
