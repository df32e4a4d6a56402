"""Importing OpenCV, and keeping its threads out of the loader's way. Other modules take `cv2` from here.

Four packages on PyPI install a module named `cv2`: `opencv-python` and `opencv-contrib-python`, each with and without
`-headless`. Any of them serves. But they overwrite each other's files, so uninstalling one breaks the other, and
those with windows need a graphics library that cluster nodes often lack.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dtrain.errors import UserError


@contextmanager
def _preserve_variable(name: str) -> Iterator[None]:
    before = os.environ.get(name)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


try:
    with _preserve_variable("LD_LIBRARY_PATH"):  # OpenCV adds to it, for every program that this one starts
        import cv2 as cv2
    VERSION: str = cv2.__version__  # an uninstalled OpenCV can leave an empty folder, which imports without an error
except (ImportError, AttributeError) as error:
    raise UserError(
        f"Cannot import OpenCV ({error}). Its packages overwrite each other, so remove them all and install one: "
        "pip uninstall -y opencv-python opencv-python-headless opencv-contrib-python opencv-contrib-python-headless "
        "&& pip install opencv-python-headless"
    ) from None


def turn_off_threads() -> None:
    """Have OpenCV work in the calling thread alone. That holds for the whole process, so it must be dtrain's own."""
    # Not 1, which waits for the pool's threads to end. A forked worker has its parent's pool without those threads.
    cv2.setNumThreads(0)
