"""A file of cached samples, which any thread or process of the node may read and add to at any time.

    table     a row for each sample: its record's offset, size and checksum, and the size of the record's layout
    records   in the order of their arrival: the label, each image, and in JSON the layout: their dtypes and shapes

A record counts only if it is whole and has its row's checksum. So an empty file is an empty cache, and neither a killed
writer, a power cut nor emptying the file under its readers can give a wrong sample. `FORMAT` goes into the file's name,
so a file of another format is never opened.
"""

import errno
import fcntl
import json
import math
import mmap
import os
import struct
import weakref
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
import xxhash

from dtrain.data.sources.base import Sample

FORMAT = 3
SAMPLE_OVERHEAD_BYTES = 80  # about: its row, its label and its layout
_ROW = struct.Struct("<QIQI")
_FILE = "file"  # in place of a dtype, for an image that is still encoded


class CacheFile:
    """The file at `path`, which must exist.

    Args:
        path: The file. One in RAM has a path in /proc.
        rows: The number of samples that it is for.
        resize: Makes room for the open file to be so long, where that has to be asked for.

    Attributes:
        capacity: The bytes beyond which this process does not make it grow.
        is_full: Whether this process has found that the file takes no more.
        is_mapped: Whether samples are views of the file, which spares a copy. Only a file in RAM that is never emptied
            may be mapped.
    """

    def __init__(self, path: str, rows: int, resize: Callable[[BinaryIO, int], None] | None = None) -> None:
        self.descriptor = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self.descriptor)
        self.capacity = math.inf
        self.is_full = False
        self.is_mapped = False
        self._is_in_ram = path.startswith("/proc/")
        self._path = f"/proc/self/fd/{self.descriptor}" if self._is_in_ram else path  # its maker may end
        self._table_bytes = rows * _ROW.size
        self._resize = resize
        self._mapping = np.zeros(0, np.uint8)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def present(self) -> np.ndarray:
        """bool [rows]: whether each has been added."""
        table = os.pread(self.descriptor, self._table_bytes, 0).ljust(self._table_bytes, b"\0")
        return np.frombuffer(table, np.uint8).reshape(-1, _ROW.size).max(axis=1) > 0

    def get(self, row: int) -> Sample | None:
        """Return a sample, which stays valid but must not be changed, or None if it is not there."""
        entry = os.pread(self.descriptor, _ROW.size, row * _ROW.size)
        offset, size, checksum, layout_size = _ROW.unpack(entry.ljust(_ROW.size, b"\0"))
        if size == 0:
            return None
        record = self._read(offset, size)
        layout = record[size - layout_size :]
        if (
            len(record) < size
            or xxhash.xxh3_64_intdigest((layout if self._is_in_ram else record).data, row) != checksum
        ):
            return None
        parts, start = [], 0
        for dtype, shape in json.loads(str(layout.data, "ascii")):
            array = np.ndarray(shape, np.uint8 if dtype == _FILE else dtype, record, start)
            parts.append(array.tobytes() if dtype == _FILE else array)
            start += array.nbytes
        label, *images = parts
        return tuple(images), np.array(label)[()]

    def _read(self, offset: int, size: int) -> np.ndarray:
        if not self.is_mapped:
            record = np.empty(size, np.uint8)
            return record[: os.preadv(self.descriptor, [record.data], offset)]
        mapping = self._mapping
        if offset + size > len(mapping):
            # A private mapping shares its pages all the same, and torch wants arrays that it may write.
            mapping = self._mapping = np.frombuffer(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY), np.uint8)
        return mapping[offset : offset + size]

    def add(self, row: int, sample: Sample) -> bool:
        """Append a sample, unless it is there. Returns False if it is past `capacity`, and may raise `OSError`."""
        parts = _record_of(sample)
        size = sum(part.nbytes for part in parts)
        checksum = xxhash.xxh3_64(seed=row)
        for part in parts[-1:] if self._is_in_ram else parts:  # in RAM only a row that is half written can mislead
            checksum.update(part)

        with open(self._path, "r+b", buffering=0) as file:  # opened anew, for a lock of this thread's own
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if self.get(row):
                    return True
                offset = max(self._table_bytes, os.fstat(file.fileno()).st_size)
                if offset + size > self.capacity:
                    return False
                if self._resize:
                    self._resize(file, offset + size)
                if os.pwritev(file.fileno(), parts, offset) < size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                entry = _ROW.pack(offset, size, checksum.intdigest(), parts[-1].nbytes)
                os.pwrite(file.fileno(), entry, row * _ROW.size)
                return True
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a worker was forked meanwhile


def _record_of(sample: Sample) -> list[memoryview]:
    """The parts of a sample's record. The last is the layout."""
    images, label = sample
    parts, layout = [], []
    for value in (label, *images):
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value, order="C")
        parts.append(array.data)
        layout.append((_FILE if isinstance(value, bytes) else array.dtype.str, array.shape))
    return [*parts, memoryview(json.dumps(layout).encode())]
