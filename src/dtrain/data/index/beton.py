"""FFCV's `.beton` files, raw and JPEG, read without FFCV.

A file holds, in order: a header; a description of each field; a record for each sample, with its numbers and a
pointer to its image; the images; and an allocation table, which gives the size of what each pointer points to.
"""

import os
import struct
from functools import partial
from typing import BinaryIO

import numpy as np

from dtrain.data.index.formats import Request
from dtrain.data.index.table import Strings, Table, places_in_one_file
from dtrain.data.sources.base import WHOLE
from dtrain.data.store.reader import MAX_FILE_BYTES
from dtrain.data.transforms.decode import MAX_PIXELS, Stored
from dtrain.errors import BadImage, UserError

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


def index(request: Request) -> dict[str, Table]:
    """The file's first image field, labelled by its field `label` or `target`, or else by its first number."""
    path = request.path
    if not path.is_file():
        return {}
    try:
        with path.open("rb") as file:
            labels, images, sizes = _read_contents(file)
    except (ValueError, struct.error) as error:
        raise UserError(f"{path} is damaged, or is no .beton file: {error}. Write it again with FFCV.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    table = Table(
        name=str(path),
        keys=(),
        containers=Strings.of([str(path.absolute())]),
        places=places_in_one_file(images["pointer"][:, None], sizes[:, None]),
        labels=labels,
        unpack=partial(_unpack, images),
    )
    return {WHOLE: table}


def _unpack(images: np.ndarray, data: bytes, row: int, _column: int) -> Stored:
    mode, width, height, _ = images[row].tolist()
    if mode != _RAW_MODE:
        return data
    if len(data) != height * width * 3 or not 0 < height * width <= MAX_PIXELS:
        raise BadImage(f"it has {len(data)} bytes for {height}x{width} pixels")
    return np.frombuffer(bytearray(data), np.uint8).reshape(height, width, 3)  # torch wants it writable


def _read_contents(file: BinaryIO) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each sample's label, its image's record, and that image's size. A `ValueError` says what is wrong."""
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
    return labels, images, image_sizes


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
