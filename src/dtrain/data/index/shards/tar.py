"""The samples of one tar file.

In a WebDataset shard, the members `dogs/001.jpg` and `dogs/001.cls` are the *fields* `jpg` and `cls` of the sample
whose *key* is `dogs/001`. tar_headers.py finds the members, tar_fields.py picks out the images and the label,
and tar_labels.py makes an array of the labels.
"""

from typing import NamedTuple

import numpy as np

from dtrain.data.index.shards.tar_fields import Fields, Members, image_spans, label_origin
from dtrain.data.index.shards.tar_headers import Damage, list_files
from dtrain.data.index.shards.tar_labels import read_labels
from dtrain.data.index.strings import Strings
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.seeding import digest

__all__ = ["Fields", "Table", "describe_fields", "members_by_key", "scan"]

# Files such as README.md and classes.txt, which describe a dataset and are not samples of it.
_NOT_SAMPLES = {"readme", "license", "classes", "labels", "meta", "metadata", "info", "_info", "thumbs"}


class Table(NamedTuple):
    """A shard's samples, in the order of their first members.

    Attributes:
        keys: Each sample's key.
        spans: int64 [samples, images, 2], each image's offset in the file and its size.
        labels: [samples], or [samples, K] if a label is a vector. All are 0 if labels were not asked for.
    """

    keys: Strings
    spans: np.ndarray
    labels: np.ndarray

    def version(self) -> str:
        """A hash of the samples' keys, their labels and the sizes of their images."""
        return digest(self.keys.text, self.labels, self.spans[..., 1])


def scan(descriptor: int, name: str, fields: Fields, size: int | None = None) -> Table:
    """Read a shard's headers and labels, but none of its images.

    Args:
        descriptor: The open, uncompressed tar file.
        name: What messages call the shard.
        fields: Which members of a sample are its images and its label.
        size: The tar file's bytes, where the open file goes on after it.
    """
    try:
        return _table(descriptor, name, fields, size)
    except Damage as error:
        raise UserError(f"The shard {name} is unusable: {error}. Replace it, or pack it again.") from None


def describe_fields(descriptor: int, key: str, fields: Fields, size: int | None = None) -> str:
    """Say which fields of the sample `key` are read and which are not. The shard must have passed `scan`."""
    members = members_by_key(descriptor, size)[key]
    spans = image_spans(key, members, fields.images)
    field_of_span = {span: field for field, span in members.items()}
    images = [field_of_span[span] for span in spans]
    parts = [f"images from {', '.join(images)}"]
    labels = []
    if fields.labelled:
        labels = [str(label_origin(descriptor, members, wanted)) for wanted in fields.label or [None]]
        parts.append(f"labels from {abbreviate(labels, 20)}")
    with_labels = [field for field in members for label in labels if f"{label}.".startswith(f"{field}.")]
    unread = [field for field in members if field not in images and field not in with_labels]
    if unread:
        parts.append(f"left out {abbreviate(unread)}")
    return "; ".join(parts)


def _table(descriptor: int, name: str, fields: Fields, size: int | None) -> Table:
    samples = {}
    spans = []
    for key, members in members_by_key(descriptor, size).items():
        images = image_spans(key, members, fields.images)
        if not images:
            if key.rpartition("/")[2].lower() in _NOT_SAMPLES:
                continue
            raise Damage(f"the sample {key} has no image, only {abbreviate(members)}. --image-field names the field")
        samples[key] = members
        spans.append(images)
    labels = read_labels(descriptor, samples, fields, name)
    shape = (len(samples), max(1, len(fields.images)), 2)
    return Table(Strings.of(samples), np.array(spans, np.int64).reshape(shape), labels)


def members_by_key(descriptor: int, size: int | None) -> dict[str, Members]:
    """A sample's members need not be neighbours: plain `tar cf` does not keep them together."""
    samples: dict[str, Members] = {}
    for path, span in list_files(descriptor, size):
        folder, slash, name = path.rpartition("/")
        stem, _, field = name.partition(".")
        if not stem or not field or path.startswith("__MACOSX/"):  # without a stem: ._001.jpg, .DS_Store
            continue
        members = samples.setdefault(folder + slash + stem, {})
        # A link to the member itself gives the very same span, and repeats nothing.
        if members.setdefault(field.lower(), span) is not span:
            raise Damage(f"it holds {path} twice")
    return samples
