"""FFCV's `.beton` files, raw and JPEG, read without FFCV.

A file holds, in order: a header; a description of each field; a record for each sample, with its numbers and a
pointer to its image; the images; and an allocation table, which gives the size of what each pointer points to.
"""

import os
import struct
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from dtrain.data.sources.base import Sample, Source
from dtrain.data.store.reader import MAX_FILE_BYTES
from dtrain.data.transforms.decode import MAX_PIXELS
from dtrain.errors import BadImage, UserError
from dtrain.runtime.seeding import digest

_VERSION = 2
_HEADER = struct.Struct("<HHIQQ")  # version, fields, page size, samples, where the allocation table is
_FIELD = struct.Struct("<B16s1024x")  # type, name, arguments
_ALLOCATION = np.dtype([("sample", "<u8"), ("pointer", "<u8"), ("size", "<u8")])

# FFCV's field types, and what each puts in a sample's record.
_FLOAT, _INT, _IMAGE, _BYTES, _ARRAY, _JSON, _TENSOR = range(7)
_POINTER_AND_SIZE = np.dtype([("pointer", "<u8"), ("size", "<u8")])
_DTYPES = {
    _FLOAT: np.dtype("<f8"),
    _INT: np.dtype("<i8"),
    _IMAGE: np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("pointer", "<u8")]),
    _BYTES: _POINTER_AND_SIZE,
    _ARRAY: np.dtype("<u8"),
    _JSON: _POINTER_AND_SIZE,
    _TENSOR: np.dtype("<u8"),
}
_RAW_MODE = 1  # an image stored as RGB pixels, not as a JPEG
_IMAGES_COMPARED = 256  # by `version`; the number is part of a run's identity


class _Contents(NamedTuple):
    """What a file's tables say of each sample."""

    labels: np.ndarray
    images: np.ndarray  # of the dtype `_DTYPES[_IMAGE]`
    image_sizes: np.ndarray  # in bytes


def names_beton(text: str) -> bool:
    """Whether `text` is the path of a `.beton` file."""
    path = Path(text).expanduser()
    return path.suffix.lower() == ".beton" and os.path.isfile(path)


class Beton(Source):
    """A `.beton` file's first image field, labelled by its field `label` or `target`, or else by its first number."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        try:
            with self._path.open("rb") as file:
                self._version = _version(file)
                self.labels, self._images, self._image_sizes = _read_contents(file)
        except (ValueError, struct.error) as error:
            raise UserError(f"{path} is damaged, or is no .beton file: {error}. Write it again with FFCV.") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None

    def read(self, index: int) -> Sample:
        mode, width, height, _ = self._images[index].tolist()
        data = self._stored_image(index)
        if mode != _RAW_MODE:
            return (data,), self.labels[index]
        if len(data) != height * width * 3 or not 0 < height * width <= MAX_PIXELS:
            raise BadImage(f"it has {len(data)} bytes for {height}x{width} pixels")
        pixels = np.frombuffer(bytearray(data), np.uint8).reshape(height, width, 3)  # torch wants it writable
        return (pixels,), self.labels[index]

    def _stored_image(self, index: int) -> bytes:
        try:
            with self._path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), int(self._image_sizes[index]), int(self._images["pointer"][index]))
                version = _version(file)
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}. Restore it.") from None
        if version != self._version:
            raise UserError(
                f"{self.name} has changed since dtrain first looked at it, so its images may not be those of its "
                "labels. Once it is as it should be, run the same command again."
            )
        return data

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.labels, self._image_sizes)

    def version(self) -> str:
        """A hash of images from all over the file: raw ones have the same size, whatever they show."""
        indices = np.linspace(0, len(self) - 1, min(len(self), _IMAGES_COMPARED)).astype(np.int64)
        return digest(*(digest(self._stored_image(index)) for index in indices.tolist()))

    def stamp(self) -> str:
        return digest(self._path, self.fingerprint, self._version)


def _version(file: BinaryIO) -> tuple[int, int]:
    """The open file's size and modification time, which change when it is written again."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _read_contents(file: BinaryIO) -> _Contents:
    """Read and check everything but the images. A `ValueError` says what is wrong with the file."""
    file_size = os.fstat(file.fileno()).st_size
    version, field_count, _, sample_count, table_offset = _HEADER.unpack(file.read(_HEADER.size))
    if version != _VERSION:
        raise ValueError(f"its version is {version}, not {_VERSION}")

    fields = [_FIELD.unpack(file.read(_FIELD.size)) for _ in range(field_count)]
    image_field, label_field = _choose_fields(fields)
    record = np.dtype([(str(number), _DTYPES[kind]) for number, (kind, _) in enumerate(fields)], align=True)

    # Check the header's counts against the file's size before allocating by them.
    records_end = file.tell() + sample_count * record.itemsize
    latest_table_offset = file_size - sample_count * _ALLOCATION.itemsize
    if not records_end <= table_offset <= latest_table_offset:
        raise ValueError("it is cut short")
    records = np.fromfile(file, record, sample_count)
    labels = records[str(label_field)].copy()
    images = records[str(image_field)].copy()

    file.seek(table_offset)
    allocation_count = min(sample_count * field_count, (file_size - table_offset) // _ALLOCATION.itemsize)
    allocations = np.fromfile(file, _ALLOCATION, allocation_count)
    image_sizes = _sizes_at(images["pointer"], allocations, file_size)
    if not np.isfinite(labels).all():
        raise ValueError("a label is not a number")
    return _Contents(labels, images, image_sizes)


def _choose_fields(fields: list[tuple[int, bytes]]) -> tuple[int, int]:
    """The positions of the image and of the label among `fields`, each of which is a type and a name."""
    kinds = [kind for kind, _ in fields]
    numeric = [number for number, kind in enumerate(kinds) if kind in (_FLOAT, _INT)]
    if _IMAGE not in kinds or not numeric or any(kind not in _DTYPES for kind in kinds):
        raise ValueError("it needs an RGBImageField, an IntField or FloatField, and no custom field")
    names = [name.rstrip(b"\0") for _, name in fields]
    named_as_label = [number for number in numeric if names[number] in (b"label", b"target")]
    return kinds.index(_IMAGE), (named_as_label or numeric)[0]


def _sizes_at(pointers: np.ndarray, allocations: np.ndarray, file_size: int) -> np.ndarray:
    """Look up each of `pointers` in the allocation table, and return the sizes of what they point to."""
    allocations = allocations[np.argsort(allocations["pointer"])]
    rows = np.searchsorted(allocations["pointer"], pointers).clip(max=len(allocations) - 1)
    found = allocations[rows]
    sizes = found["size"]
    unlisted = found["pointer"] != pointers
    too_large = sizes > min(file_size, MAX_FILE_BYTES)
    past_the_end = pointers > file_size - sizes
    if (unlisted | too_large | past_the_end).any():
        raise ValueError("its images are not where its table says")
    return sizes
