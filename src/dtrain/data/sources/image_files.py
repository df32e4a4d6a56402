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
from dtrain.runtime.seeding import digest

MAX_FILE_BYTES = 1_000_000_000
EXTENSIONS = ("jpg", "jpeg", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "avif", "npy")
_ENDINGS = tuple(f".{extension}" for extension in EXTENSIONS)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def read_file(path: str) -> bytes:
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
    """`paths` has one column for each image of a sample; the first is the sample's key."""

    def __init__(self, root: str, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None):
        self.name, self._paths, self.labels, self.classes = root, paths, labels, classes
        self._root = os.path.abspath(root)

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
        seen = np.zeros((len(self._paths), len(self), 2), np.int64)
        for column, row in zip(self._paths, seen, strict=True):
            for index in range(len(self)):
                with suppress(OSError):
                    status = os.stat(os.path.join(self._root, column[index]))
                    row[index] = status.st_size, status.st_mtime_ns
        return digest(self._root, self.fingerprint, seen)
