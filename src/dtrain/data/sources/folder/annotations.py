"""The label files of two well-known validation sets that have no folder per class: Tiny ImageNet's and ImageNet's."""

import re
from pathlib import Path

import numpy as np

from dtrain.data.sources.archive.path import AnyPath, read_text
from dtrain.data.sources.archive.source import image_files
from dtrain.data.sources.base import Source
from dtrain.data.sources.folder import imagenet
from dtrain.data.sources.spelling import split_name
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_MAX_BYTES = 100_000_000
_KAGGLE_LABELS = "LOC_val_solution.csv"
# A word of a line such as `val_0.JPEG n03444034 0 32 44 62` or `ILSVRC2012_val_00048981,n03995372 85 1 499 272`.
_WORD = re.compile(r'[^\s,;"]+')


def find_annotations(root: AnyPath) -> AnyPath | None:
    """The file that labels the images under `root`, or None."""
    root = root.absolute()
    candidates = [root / "val_annotations.txt"]
    if split_name(root.name) == "val":
        candidates += [folder / _KAGGLE_LABELS for folder in _nearby(root)]
    return next((path for path in candidates if path.is_file()), None)


def find_imagenet_labels(root: AnyPath) -> AnyPath:
    """The file that labels `root`, which holds ImageNet's validation images: the development kit, or Kaggle's."""
    for folder in _nearby(root.absolute()):
        if (folder / _KAGGLE_LABELS).is_file():
            return folder / _KAGGLE_LABELS
        devkit = imagenet.devkit_in(folder)
        if devkit:
            return devkit
    raise UserError(
        f"{root} holds ImageNet's validation images, whose labels are a download of their own. Put "
        f"{imagenet.DEVKIT}.tar.gz, or Kaggle's {_KAGGLE_LABELS}, beside it."
    )


def annotated_images(root: AnyPath, paths: Strings, file: AnyPath) -> Source:
    """The images `paths` under `root`, labelled by `file`."""
    log.info(f"{root}: the labels are from {file}.")
    is_devkit = file.name.startswith(imagenet.DEVKIT)
    class_of_image = imagenet.validation_classes(file) if is_devkit else _classes_in_lines(file)
    image_ids = [_image_id(path) for path in paths]
    missing = [paths[index] for index, image_id in enumerate(image_ids) if image_id not in class_of_image]
    if missing:
        raise UserError(f"{file} has no label for {abbreviate(missing)}. Add it, or take the image out of {root}.")
    classes, labels = np.unique([class_of_image[image_id] for image_id in image_ids], return_inverse=True)
    return image_files(root, [paths], labels.astype(np.int64), classes.tolist())


def _nearby(root: AnyPath) -> list[AnyPath]:
    """Kaggle's file lies four levels above ILSVRC/Data/CLS-LOC/val."""
    return [root, *root.parents[:4]]


def _classes_in_lines(file: AnyPath) -> dict[str, str]:
    """Each line starts with an image's name and its class."""
    class_of_image = {}
    for line in read_text(file, _MAX_BYTES, "label file").split("\n"):
        words = _WORD.findall(line)
        if len(words) > 1:
            class_of_image[_image_id(words[0])] = words[1]
    return class_of_image


def _image_id(path: str) -> str:
    return Path(path).stem.lower()
