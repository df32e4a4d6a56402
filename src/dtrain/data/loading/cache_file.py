"""A file of cached samples, which any thread or process of the node may read and add to at any time.

    table     a row for each sample: its record's offset, size and checksum, and the size of the record's layout
    records   in the order of their arrival: the label, each image, and in JSON the layout: their dtypes and shapes

A record counts only if it has its row's checksum. So an empty file is an empty cache, and neither a killed writer, a
power cut nor emptying the file under its readers can give a wrong sample. The file is read and never mapped, so a
worker's memory stays flat. `FORMAT` goes into the file's name, so a file of another format is never opened.
"""

import errno
import fcntl
import json
import math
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
        path: The file. Each writer opens it anew, to get a lock of its own.
        rows: The number of samples that it is for.
        resize: Makes room for the open file to be so long, where that has to be asked for.

    Attributes:
        capacity: The bytes beyond which this process does not make it grow.
        is_full: Whether this process has found that the file takes no more.
    """

    def __init__(self, path: str, rows: int, resize: Callable[[BinaryIO, int], None] | None = None) -> None:
        self.descriptor = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self.descriptor)
        self.capacity = math.inf
        self.is_full = False
        # Another process's /proc/PID goes with that process.
        self._path = f"/proc/self/fd/{self.descriptor}" if path.startswith("/proc/") else path
        self._table_bytes = rows * _ROW.size
        self._resize = resize

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def present(self) -> np.ndarray:
        """bool [rows]: whether each has been added."""
        table = os.pread(self.descriptor, self._table_bytes, 0).ljust(self._table_bytes, b"\0")
        return np.frombuffer(table, np.uint8).reshape(-1, _ROW.size).any(axis=1)

    def get(self, row: int) -> Sample | None:
        """Return a sample, which is the caller's to keep, or None if it is not there."""
        entry = os.pread(self.descriptor, _ROW.size, row * _ROW.size)
        offset, size, checksum, layout_size = _ROW.unpack(entry.ljust(_ROW.size, b"\0"))
        if size == 0:
            return None
        record = np.empty(size, np.uint8)
        if (
            os.preadv(self.descriptor, [record.data], offset) < size
            or xxhash.xxh3_64_intdigest(record, row) != checksum
        ):
            return None
        parts, start = [], 0
        for dtype, shape in json.loads(record[size - layout_size :].tobytes()):
            array = np.ndarray(shape, np.uint8 if dtype == _FILE else dtype, record, start)
            parts.append(array.tobytes() if dtype == _FILE else array)
            start += array.nbytes
        label, *images = parts
        return tuple(images), np.array(label)[()]

    def add(self, row: int, sample: Sample) -> bool:
        """Append a sample, unless it is there. Returns False if it is past `capacity`, and may raise `OSError`."""
        images, label = sample
        parts = [np.asarray(label, order="C")]
        layout = [(parts[0].dtype.str, parts[0].shape)]
        for image in images:
            parts.append(np.frombuffer(image, np.uint8) if isinstance(image, bytes) else np.ascontiguousarray(image))
            layout.append((_FILE if isinstance(image, bytes) else image.dtype.str, parts[-1].shape))
        parts.append(np.frombuffer(json.dumps(layout).encode(), np.uint8))
        checksum = xxhash.xxh3_64(seed=row)
        for part in parts:
            checksum.update(part)
        size = sum(part.nbytes for part in parts)

        with open(self._path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if self.get(row):
                    return True
                offset = max(self._table_bytes, os.fstat(file.fileno()).st_size)
                if offset + size > self.capacity:
                    return False
                if self._resize:
                    self._resize(file, offset + size)
                if os.pwritev(file.fileno(), [part.data for part in parts], offset) < size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                entry = _ROW.pack(offset, size, checksum.intdigest(), parts[-1].nbytes)
                os.pwrite(file.fileno(), entry, row * _ROW.size)
                return True
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a worker was forked meanwhile
