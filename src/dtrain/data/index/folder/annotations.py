"""The label files of two well-known validation sets that have no folder per class: Tiny ImageNet's and ImageNet's."""

import re
from pathlib import Path

import numpy as np

from dtrain.data.index.any_path import AnyPath, read_text
from dtrain.data.index.folder import imagenet
from dtrain.data.index.spelling import split_name
from dtrain.data.index.table import Strings, Table, image_files
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_MAX_BYTES = 100_000_000
_KAGGLE_LABELS = "LOC_val_solution.csv"
# A word of a line such as `val_0.JPEG n03444034 0 32 44 62` or `ILSVRC2012_val_00048981,n03995372 85 1 499 272`.
_WORD = re.compile(r'[^\s,;"]+')
_WORDS_OF_A_BOX = 5  # a class and four coordinates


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


def annotated_images(root: AnyPath, paths: Strings, file: AnyPath) -> Table:
    """The images `paths` under `root`, labelled by `file`."""
    log.info(f"{root}: the labels are from {file}.")
    image_ids = [_image_id(path) for path in paths]
    if file.name.startswith(imagenet.DEVKIT):
        class_of_image = imagenet.validation_classes(file)
    else:
        class_of_image = _classes_in_lines(file, set(image_ids))
    missing = [paths[index] for index, image_id in enumerate(image_ids) if image_id not in class_of_image]
    if missing:
        raise UserError(f"{file} has no label for {abbreviate(missing)}. Add it, or take the image out of {root}.")
    classes, labels = np.unique([class_of_image[image_id] for image_id in image_ids], return_inverse=True)
    return image_files(root, [paths], labels.astype(np.int64), classes.tolist())


def _nearby(root: AnyPath) -> list[AnyPath]:
    """Kaggle's file lies four levels above ILSVRC/Data/CLS-LOC/val."""
    return [root, *root.parents[:4]]


def _classes_in_lines(file: AnyPath, image_ids: set[str]) -> dict[str, str]:
    """The class of each of these images. A line has an image's name, and then its class alone or its boxes."""
    class_of_image: dict[str, str] = {}
    for number, line in enumerate(read_text(file, _MAX_BYTES, "label file").split("\n"), start=1):
        words = _WORD.findall(line)
        if len(words) < 2 or _image_id(words[0]) not in image_ids:
            continue
        image, label = _image_id(words[0]), words[1]
        # A stray tab or space would make a part of a name the class, and only the count of the words shows it.
        if len(words) > 2 and (len(words) - 1) % _WORDS_OF_A_BOX != 0:
            raise _damaged(file, number, f"{line.strip()[:80]!r} is not an image's name with a class and its box")
        if class_of_image.setdefault(image, label) != label:
            raise _damaged(file, number, f"an earlier line gives {words[0]} another class")
    return class_of_image


def _damaged(file: AnyPath, line: int, problem: str) -> UserError:
    return UserError(f"{file}, line {line}: {problem}. Correct the line, or download the file again.")


def _image_id(path: str) -> str:
    return Path(path).stem.lower()
