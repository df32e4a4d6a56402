"""The label files of two well-known validation sets that have no folder per class: Tiny ImageNet's and Kaggle's
ImageNet's."""

import re
from pathlib import Path

import numpy as np

from dtrain.config.text_files import read_text
from dtrain.data.sources.base import Source
from dtrain.data.sources.image_files import ImageFiles
from dtrain.data.sources.spelling import split_name
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError, abbreviate

_MAX_BYTES = 100_000_000
# A word of a line such as `val_0.JPEG n03444034 0 32 44 62` or `ILSVRC2012_val_00048981,n03995372 85 1 499 272`.
_WORD = re.compile(r'[^\s,;"]+')


def find_annotations(root: Path) -> Path | None:
    """The file that labels the images under `root`, or None."""
    root = root.absolute()
    candidates = [root / "val_annotations.txt"]
    if split_name(root.name) == "val":
        # Kaggle's file lies four levels above ILSVRC/Data/CLS-LOC/val.
        candidates += [folder / "LOC_val_solution.csv" for folder in (root, *root.parents[:4])]
    return next((path for path in candidates if path.is_file()), None)


def annotated_images(root: Path, paths: Strings, file: Path) -> Source:
    """The images `paths` under `root`, labelled by `file`, whose lines start with an image's name and its class."""
    class_of_image = {}
    for line in read_text(file, _MAX_BYTES, "label file").split("\n"):
        words = _WORD.findall(line)
        if len(words) > 1:
            class_of_image[_image_id(words[0])] = words[1]

    image_ids = [_image_id(path) for path in paths]
    missing = [paths[index] for index, image_id in enumerate(image_ids) if image_id not in class_of_image]
    if missing:
        raise UserError(f"{file} has no label for {abbreviate(missing)}. Add it, or take the image out of {root}.")
    classes, labels = np.unique([class_of_image[image_id] for image_id in image_ids], return_inverse=True)
    return ImageFiles(str(root), [paths], labels.astype(np.int64), classes.tolist())


def _image_id(path: str) -> str:
    return Path(path).stem.lower()
