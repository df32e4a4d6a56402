"""FFCV's `.beton` files, raw and JPEG, read without FFCV."""

import os
import struct
from functools import cached_property
from pathlib import Path

import numpy as np

from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.image_files import MAX_FILE_BYTES
from dtrain.data.transforms.decode import MAX_PIXELS
from dtrain.errors import BadImage, UserError
from dtrain.runtime.seeding import digest

_HEADER = struct.Struct("<HHIQQ")  # version, fields, page size, samples, where the allocation table is
_FIELD = struct.Struct("<B16s1024x")  # type, name, arguments
_IMAGE = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("pointer", "<u8")])
_BYTES = np.dtype([("pointer", "<u8"), ("size", "<u8")])
# By type number: float, int, image, bytes, array, JSON, tensor.
_TYPES = [np.dtype("<f8"), np.dtype("<i8"), _IMAGE, _BYTES, np.dtype("<u8"), _BYTES, np.dtype("<u8")]
_ALLOCATION = np.dtype([("sample", "<u8"), ("pointer", "<u8"), ("size", "<u8")])
_RAW = 1


class Beton(Source):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path.absolute()
        try:
            self._load()
        except (ValueError, struct.error) as error:
            raise UserError(f"{path} is damaged, or is no .beton file: {error}. Write it again with FFCV.") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None

    def _load(self) -> None:
        with self._path.open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            version, field_count, _, count, table_at = _HEADER.unpack(file.read(_HEADER.size))
            if version != 2:
                raise ValueError(f"its version is {version}, not 2")
            fields = [_FIELD.unpack(file.read(_FIELD.size)) for _ in range(field_count)]
            kinds = [kind for kind, _ in fields]
            if 2 not in kinds or not {0, 1} & set(kinds) or max(kinds) >= len(_TYPES):
                raise ValueError("it needs an RGBImageField, an IntField or FloatField, and no custom field")
            record = np.dtype([(str(n), _TYPES[kind]) for n, kind in enumerate(kinds)], align=True)
            if not file.tell() + count * record.itemsize <= table_at <= length - count * _ALLOCATION.itemsize:
                raise ValueError("it is cut short")
            records = np.fromfile(file, record, count)
            file.seek(table_at)
            allocations = np.fromfile(
                file, _ALLOCATION, min(count * field_count, (length - table_at) // _ALLOCATION.itemsize)
            )
        numbers = [n for n, kind in enumerate(kinds) if kind in (0, 1)]
        label = next((n for n in numbers if fields[n][1].rstrip(b"\0") in (b"label", b"target")), numbers[0])
        self.labels, self._images = records[str(label)].copy(), records[str(kinds.index(2))].copy()
        allocations = allocations[np.argsort(allocations["pointer"])]
        pointers = self._images["pointer"]
        found = allocations[np.searchsorted(allocations["pointer"], pointers).clip(max=len(allocations) - 1)]
        self._sizes = found["size"]
        if (
            (found["pointer"] != pointers).any()
            or (self._sizes > min(length, MAX_FILE_BYTES)).any()
            or (pointers > length - self._sizes).any()
        ):
            raise ValueError("its images are not where its table says")
        if not np.isfinite(self.labels).all():
            raise ValueError("a label is not a number")

    def read(self, index: int) -> Sample:
        mode, width, height, pointer = self._images[index].tolist()
        with self._path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), int(self._sizes[index]), pointer)
        if mode != _RAW:
            return (data,), self.labels[index]
        if len(data) != height * width * 3 or not 0 < height * width <= MAX_PIXELS:
            raise BadImage(f"it has {len(data)} bytes for {height}x{width} pixels")
        return (np.frombuffer(bytearray(data), np.uint8).reshape(height, width, 3),), self.labels[index]

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.labels, self._sizes)

    def stamp(self) -> str:
        return digest(self._path, self.fingerprint, self._path.stat().st_mtime_ns)
