"""The table of one tar shard.

The members `dogs/001.jpg` and `dogs/001.cls` are the *fields* `jpg` and `cls` of the sample whose *key* is `dogs/001`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from dtrain.config.labels import LabelForm
from dtrain.data.index.categories import Categories
from dtrain.data.index.labels.cells import cell_of
from dtrain.data.index.labels.values import shard_labels
from dtrain.data.index.labels.vectors import LabelReading, as_classes
from dtrain.data.index.shards.tar_fields import (
    Members,
    find_label,
    find_text,
    has_label,
    image_fields,
    key_and_field,
    titled_groups,
)
from dtrain.data.index.table import Strings
from dtrain.data.index.tar_members import Damage, list_files
from dtrain.data.store.byte_cache import Opened
from dtrain.data.store.shard import Shard, ShardFormat, ShardTable
from dtrain.errors import NoSuchField, UserError, abbreviate
from dtrain.runtime.logs import track

# Files such as README.md and classes.txt, which describe a dataset and are not samples of it.
_NOT_SAMPLES = {"readme", "license", "classes", "labels", "meta", "metadata", "info", "_info", "thumbs"}


class Fields(NamedTuple):
    """What to read of each sample.

    Attributes:
        images: The fields that hold its images. If there are none, its one image is found by its extension.
        label: The field that holds its label, or `json.KEY` for a key in one. If there is none, the usual ones are
            tried. Several give a value each.
        labelled: False if no label is read.
        classes: The number of each class, for labels that are names. A shard by itself cannot show them all.
        reading: How labels of several values are read.
        wants_one_class: Whether a label that is a vector marks one class.
        form: What the user or the index says that a label is.
        group: The field that holds its group, if that is read.
        fold: Likewise its fold.
        finds_group: Whether a field with a title such as `patient` is the group, where `group` is None.
    """

    images: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    labelled: bool = True
    classes: Mapping[str, int] = {}
    reading: LabelReading = LabelReading()
    wants_one_class: bool = False
    form: LabelForm | None = None
    group: str | None = None
    fold: str | None = None
    finds_group: bool = False

    def as_wanted(self, labels: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
        """`labels`, or the class that each marks if they are vectors and one class is wanted."""
        return as_classes(labels, self.form, place) if labels.ndim == 2 and self.wants_one_class else labels


def tar_format(fields: Fields) -> ShardFormat:
    """The format of tar shards of which `fields` are read."""
    return ShardFormat(
        index=partial(index_shard, fields=fields),
        settings=("tar", *fields._replace(form=None, wants_one_class=False)),
        images=fields.images,
        has_labels=fields.labelled,
        relabel=fields.as_wanted,
    )


def index_shard(shard: Shard, opened: Opened, fields: Fields) -> ShardTable:
    """Read the headers and labels of an open, uncompressed shard, but none of its images.

    Its samples are in the order of their first members. If no labels are asked for, all are 0.
    """
    by_key: dict[str, Members] = {}
    try:
        by_key = _members_by_key(shard, opened)
        return _table(shard, opened, by_key, fields)
    except Damage as error:
        kind = NoSuchField if by_key and not _has_named_fields(opened.descriptor, by_key, fields) else UserError
        raise kind(f"The shard {shard.name} is unusable: {error}. Replace it, or pack it again.") from None


def _has_named_fields(descriptor: int, by_key: dict[str, Members], fields: Fields) -> bool:
    """Whether each field that a flag names is in at least one sample."""
    if fields.images and not any(image_fields(key, members, fields.images) for key, members in by_key.items()):
        return False
    for wanted in fields.label if fields.labelled else ():
        if not any(has_label(descriptor, key, members, wanted) for key, members in by_key.items()):
            return False
    return True


def _table(shard: Shard, opened: Opened, by_key: dict[str, Members], fields: Fields) -> ShardTable:
    samples = {}
    spans = []
    for key, members in by_key.items():
        images = image_fields(key, members, fields.images)
        if images:
            samples[key] = members
            spans.append([members[field] for field in images])
        elif key.rpartition("/")[2].lower() not in _NOT_SAMPLES:
            raise Damage(f"the sample {key} has no image, only {abbreviate(members)}. --image-field names the field")

    def texts(field: str | None) -> Categories | None:
        if not field:
            return None
        return Categories.of(field, [find_text(opened.descriptor, members, field) for members in samples.values()])

    return ShardTable.of(
        shard,
        np.array(spans, np.int64).reshape(len(samples), len(fields.images) or 1, 2),
        keys=[Strings.of(samples)],
        labels=_labels(shard, opened.descriptor, samples, fields),
        groups=texts(fields.group or _titled_group(shard, opened.descriptor, samples, fields)),
        folds=texts(fields.fold),
        fields=_describe(opened.descriptor, *next(iter(samples.items())), fields) if samples else "",
    )


def _titled_group(shard: Shard, descriptor: int, samples: dict[str, Members], fields: Fields) -> str | None:
    """The field of the first sample that its title makes the group, unless it is the label."""
    if not fields.finds_group or not samples:
        return None
    labels = {word for wanted in fields.label for word in wanted.lower().split(".")}
    found = {name for name in titled_groups(descriptor, next(iter(samples.values()))) if name.lower() not in labels}
    if len(found) > 1:
        names = abbreviate(sorted(found))
        raise UserError(f"{shard.name}: the fields {names} could each hold the group. Name one with --group-field.")
    return next(iter(found), None)


def _members_by_key(shard: Shard, opened: Opened) -> dict[str, Members]:
    """A sample's members need not be neighbours: plain `tar cf` does not keep them together."""
    samples: dict[str, Members] = {}
    for path, span in track(list_files(opened.descriptor, opened.size), None, f"Indexing {shard.name}"):
        key, field = key_and_field(path)
        if field and samples.setdefault(key, {}).setdefault(field, span) != span:  # a link to itself repeats nothing
            raise Damage(f"it holds {path} twice")
    return samples


def _labels(shard: Shard, descriptor: int, samples: dict[str, Members], fields: Fields) -> np.ndarray:
    if not fields.labelled or not samples:
        return np.zeros(len(samples))
    keys = list(samples)

    def place(row: int) -> str:
        return f"{keys[row]} in {shard.name}"

    columns = []
    for wanted in fields.label or [None]:
        values = [find_label(descriptor, key, members, wanted)[0] for key, members in samples.items()]
        if len(fields.label) <= 1 and None in values:  # among several, a null is a blank
            raise Damage(f"the sample {keys[values.index(None)]} has no label, only null. --label-field names another")
        columns.append([cell_of(value) for value in values])
    return shard_labels(columns, fields.label, fields.reading, fields.classes, place)


def _describe(descriptor: int, key: str, members: Members, fields: Fields) -> str:
    """Say which of a sample's fields are read and which are not."""
    images = image_fields(key, members, fields.images)
    parts = [f"images from {', '.join(images)}"]
    labels = []
    if fields.labelled:
        labels = [find_label(descriptor, key, members, wanted)[1] for wanted in fields.label or [None]]
        parts.append(f"labels from {abbreviate(labels, 20)}")
    with_labels = [field for field in members for label in labels if f"{label}.".startswith(f"{field}.")]
    unread = [field for field in members if field not in images and field not in with_labels]
    if unread:
        parts.append(f"left out {abbreviate(unread)}")
    return "; ".join(parts)
