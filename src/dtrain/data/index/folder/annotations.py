"""The label files of two well-known validation sets that have no folder per class: Tiny ImageNet's and ImageNet's.

ImageNet's are Kaggle's CSV file, or the development kit. The kit has a line for each image with its class's number.
Those numbers are its own, and not the order of any pretrained head, so its `meta.mat` is needed too: it gives each
number's WordNet id.
"""

import io
import re
import tarfile
from pathlib import Path

import numpy as np

from dtrain.data.index.any_path import AnyPath, read_bytes, read_text
from dtrain.data.index.spelling import split_name
from dtrain.data.index.table import Strings, Table, image_files
from dtrain.errors import UserError, abbreviate, require
from dtrain.runtime.logs import log

DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat")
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


def is_imagenets(path: str) -> bool:
    """Whether `path` is that of one of ImageNet's validation images, with no folder."""
    return bool(re.fullmatch(r"ILSVRC2012_val_\d{8}\.\w+", path, re.IGNORECASE))


def find_imagenet_labels(root: AnyPath) -> AnyPath:
    """The file that labels `root`, which holds ImageNet's validation images. The kit may be an unpacked folder."""
    for folder in _nearby(root.absolute()):
        for name in (_KAGGLE_LABELS, f"{DEVKIT}.tar.gz", f"{DEVKIT}.tar", DEVKIT):
            if (folder / name).is_file() or (folder / name).is_dir():
                return folder / name
    raise UserError(
        f"{root} holds ImageNet's validation images, whose labels are a download of their own. Put "
        f"{DEVKIT}.tar.gz, or Kaggle's {_KAGGLE_LABELS}, beside it."
    )


def annotated_images(root: AnyPath, paths: Strings, file: AnyPath) -> Table:
    """The images `paths` under `root`, labelled by `file`."""
    log.info(f"{root}: the labels are from {file}.")
    image_ids = [_image_id(path) for path in paths]
    if file.name.startswith(DEVKIT):
        class_of_image = _classes_in_devkit(file)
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
        has_whole_boxes = len(words) == 2 or (len(words) - 1) % _WORDS_OF_A_BOX == 0
        if not has_whole_boxes or class_of_image.setdefault(image, label) != label:
            raise UserError(f"{file}, line {number}: it is damaged, or gives an image a second class. Correct it.")
    return class_of_image


def _classes_in_devkit(devkit: AnyPath) -> dict[str, str]:
    """The WordNet id of each validation image."""
    matlab = require("scipy.io", f"Reading {devkit}")
    try:
        if devkit.is_dir():
            truth, meta = (read_bytes(devkit / name, _MAX_BYTES, "label file") for name in _DEVKIT_FILES)
        else:
            with tarfile.open(fileobj=io.BytesIO(read_bytes(devkit, _MAX_BYTES, "development kit"))) as archive:
                files = [archive.extractfile(f"{DEVKIT}/{name}") for name in _DEVKIT_FILES]
                truth, meta = (file.read() for file in files if file)
        synsets = matlab.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        ids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return {f"ilsvrc2012_val_{image:08}": ids[int(number)] for image, number in enumerate(truth.split(), 1)}
    except Exception as error:  # SciPy raises many kinds
        raise UserError(f"{devkit} is cut short or damaged: {error}. Download it again.") from None


def _image_id(path: str) -> str:
    return Path(path).stem.lower()
