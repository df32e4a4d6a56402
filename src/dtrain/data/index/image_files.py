"""Samples that are image files under one root. Folders and manifests both come down to this."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.strings import Strings
from dtrain.data.index.table import PLACE, WHOLE_FILE, Table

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


def image_files(
    root: str | AnyPath, paths: Sequence[Strings], labels: np.ndarray, classes: Sequence[str] | None
) -> Table:
    """The table of the files `paths` under `root`, which has a column for each image of a sample."""
    if not isinstance(root, str | Path):
        return root.table(paths, labels, classes)
    places = np.zeros((len(labels), len(paths)), PLACE)
    places["container"] = np.arange(places.size).reshape(len(paths), len(labels)).T
    places["size"] = WHOLE_FILE
    return Table(
        name=str(root),
        keys=paths,
        root=os.path.abspath(root),
        containers=Strings.joined(paths),
        places=places,
        labels=labels,
        classes=classes,
    )


def unlabelled_files(root: AnyPath, paths: Strings) -> Table:
    """Images to predict on. Each has the label 0, which nothing reads."""
    return image_files(root, [paths], labels=np.zeros(len(paths), np.int64), classes=None)
