"""Samples that are files under one root. Folders and manifests both come down to this."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.spelling import nfc
from dtrain.data.sources.strings import Strings
from dtrain.errors import BadImage, format_bytes
from dtrain.runtime.progress import note_progress
from dtrain.runtime.seeding import digest

MAX_FILE_BYTES = 1_000_000_000
EXTENSIONS = (
    *("jpg", "jpeg", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "avif", "npy"),
    *("heic", "heif"),  # decoding these takes pillow-heif
)
_ENDINGS = tuple(f".{extension}" for extension in EXTENSIONS)


def is_image_name(name: str) -> bool:
    """Whether `name` ends in one of `EXTENSIONS`, in any case."""
    return name.lower().endswith(_ENDINGS)


def is_heif_name(name: str) -> bool:
    """Whether `name` is that of a HEIC or HEIF photo."""
    return name.lower().endswith((".heic", ".heif"))


def read_file(path: str) -> bytes:
    """An image file's bytes. Raises `BadImage` if the file cannot be read, or is too large to be an image."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang the run
        try:
            size = os.fstat(descriptor).st_size
            if size > MAX_FILE_BYTES:
                raise BadImage(f"it is {format_bytes(size)}, and the limit is {format_bytes(MAX_FILE_BYTES)}")
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadImage(error.strerror) from None


class ImageFiles(Source):
    """Image files with their labels.

    Args:
        root: The folder that the paths start from.
        paths: A column of N paths for each image of a sample; usually there is one. The first holds the samples' keys.
        labels: A row for each sample.
        classes: The name of each class number, or None if the labels are bare numbers.
    """

    def __init__(self, root: str, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None) -> None:
        self.name = root
        self.labels = labels
        self.classes = classes
        self._root = os.path.abspath(root)
        self._paths = paths

    def read(self, index: int) -> Sample:
        files = tuple(read_file(os.path.join(self._root, column[index])) for column in self._paths)
        return files, self.labels[index]

    def key(self, index: int) -> str:
        return self._paths[0][index]

    def describe(self, index: int) -> str:
        return " + ".join(os.path.join(self._root, column[index]) for column in self._paths)

    @cached_property
    def fingerprint(self) -> str:
        names = (nfc(column.text.tobytes().decode(errors="surrogateescape")) for column in self._paths)
        return digest(*names, self.labels)

    def stamp(self) -> str:
        sizes_and_times = np.zeros((len(self._paths), len(self), 2), np.int64)
        for column_number, column in enumerate(self._paths):
            for index, path in enumerate(column):
                note_progress()
                with suppress(OSError):  # a missing file is reported when it is read
                    status = os.stat(os.path.join(self._root, path))
                    sizes_and_times[column_number, index] = status.st_size, status.st_mtime_ns
        return digest(self._root, self.fingerprint, sizes_and_times)
