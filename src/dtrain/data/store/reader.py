"""The one reader, which gets the images of any table. Threads and forked workers use it at the same time."""

import os
import weakref
from collections.abc import Callable

from dtrain.data.index.table import WHOLE_FILE, Table
from dtrain.data.transforms.decode import Stored
from dtrain.errors import BadImage, UserError, format_bytes

MAX_FILE_BYTES = 1_000_000_000

# Given a container's path, an offset and a size, it returns those bytes.
ReadRange = Callable[[str, int, int], bytes]


def read_images(table: Table, row: int, read_range: ReadRange) -> tuple[Stored, ...]:
    """The images of one sample. Raises `BadImage` if one is missing or damaged."""
    images = []
    for column, (container, offset, size) in enumerate(table.places[row].tolist()):
        path = os.path.join(table.root, table.containers[container])
        if size == WHOLE_FILE:
            data = read_file(path)
        else:
            _check_size(size)
            data = read_range(path, offset, size)
        images.append(table.unpack(data, row, column) if table.unpack else data)
    return tuple(images)


def read_file(path: str) -> bytes:
    """An image file's bytes. Raises `BadImage` if the file cannot be read, or is too large to be an image."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang the run
        try:
            size = os.fstat(descriptor).st_size
            _check_size(size)
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadImage(error.strerror) from None


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"it is {format_bytes(size)}, and the limit is {format_bytes(MAX_FILE_BYTES)}")


class OpenContainer:
    """A file that holds many images. It stays open as long as this object lives, even if the cache evicts it.

    Args:
        path: The file.
        open_copy: See `Table`.
    """

    def __init__(self, path: str, open_copy: Callable[[str], int] | None) -> None:
        self._path = path
        try:
            self._descriptor = open_copy(path) if open_copy else os.open(path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot open {path}: {error.strerror}. Check the path and its permissions.") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._version = None if open_copy else self._current_version()  # a copy in the cache never changes

    def read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._descriptor, size, offset)  # it moves no position, so all readers share the file
        except OSError as error:
            raise UserError(f"Cannot read {self._path}: {error.strerror}. Check its disk.") from None
        if self._version and self._current_version() != self._version:
            raise UserError(
                f"{self._path} has changed since dtrain first looked at it, so its images may not be those of its "
                "labels. Once it is as it should be, run the same command again."
            )
        return data

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
