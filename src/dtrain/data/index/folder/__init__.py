"""Image folders: `ROOT/CLASS/IMAGE.jpg`, or `ROOT/SPLIT/CLASS/IMAGE.jpg`.

layout.py tells splits from classes, listing.py finds the images, and this module labels them by their folders, unless
a file does (annotations.py, manifest/described_folder.py). The folder may be on a disk or in an archive.
"""

import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.folder import annotations, layout
from dtrain.data.index.folder.layout import choose_splits, is_listed_class, split_folders, training_folder_beside
from dtrain.data.index.folder.listing import Listing, list_images
from dtrain.data.index.formats import Request
from dtrain.data.index.spelling import SPLITS, lookalikes, nfc
from dtrain.data.index.table import EXTENSIONS, Strings, Table, image_files, is_heif_name, unlabelled_files
from dtrain.data.sources.base import WHOLE
from dtrain.distributed.world import once_on_each_node
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_PLACEHOLDER_CLASSES = ("images", "test", "unknown")  # what datasets call the one folder of their unlabelled images


def index(request: Request) -> dict[str, Table]:
    if not os.path.isdir(request.path):
        return {}
    return once_on_each_node(lambda: index_folder(request.path, request), request.world)


def index_folder(root: AnyPath, request: Request) -> dict[str, Table]:
    """A table for each split of `root`, which is a folder of classes, or a folder of splits that are such."""
    config = request.config
    if not request.labelled:  # then all the images are one table, however they are arranged, unless a split is wanted
        return index_splits(split_folders(root) if request.split else {}, request) or {WHOLE: _unlabelled(root, config)}
    root = layout.data_folder(root)
    folders = choose_splits(root, config)
    if folders:
        return index_splits(folders, request)
    described = layout.open_described(root, config, by_split=True)
    if described:
        return described
    table = labelled_images(root, config, decides_classes=_decides_classes(request))
    training_folder = training_folder_beside(root)
    if training_folder:
        _adopt_classes(table, class_names(list_images(training_folder, config)))
    return {WHOLE: table}


def index_splits(folders: dict[str, AnyPath], request: Request) -> dict[str, Table]:
    """A table for each split's folder. A test folder without labels, as competitions have, is left out."""
    config = request.config
    if not request.labelled:
        wanted = [request.split] if request.split in folders else list(folders)  # the others may take long to list
        return {split: _unlabelled(folders[split], config) for split in wanted}

    tables: dict[str, Table] = {}
    for split in sorted(folders, key=SPLITS.index):
        try:
            described = layout.open_described(folders[split], config, by_split=False, train=folders.get("train"))
            if described:
                tables[split] = described[WHOLE]
            else:
                tables[split] = labelled_images(folders[split], config, tables.get("train"), _decides_classes(request))
        except Unlabelled:
            if split != "test" or not tables:
                raise
            log.info(f"{folders[split]} has no labels, so it is left out. `dtrain predict` can label it.")
    return tables


def _unlabelled(root: AnyPath, config: DataConfig) -> Table:
    return unlabelled_files(root, list_some_images(root, config).paths)


def _decides_classes(request: Request) -> bool:
    """Whether the model gets its classes from this data. A trained run's config has its head's size."""
    return request.flag == "--data" and not request.config.num_classes


def _adopt_classes(table: Table, training_classes: list[str]) -> None:
    """Number `table` by the training set's classes if it has only some: an absent one must not shift the rest."""
    own_classes = table.classes or []
    if set(own_classes) < set(training_classes):
        new_numbers = np.searchsorted(training_classes, own_classes)
        table.labels = new_numbers[table.labels]
        table.classes = training_classes


class Unlabelled(UserError):
    """A folder has images, but nothing says which class they are of."""


def list_some_images(root: AnyPath, config: DataConfig) -> Listing:
    """List the images under `root`, name what else is there, and refuse a folder that has none."""
    listing = list_images(root, config)
    photos = sum(count for kind, count in listing.left_out.items() if kind.startswith(".") and is_heif_name(kind))
    if photos > config.max_bad_samples:
        doubt(
            f"{root} holds {photos:,} HEIC photos. To read them, `pip install pillow-heif`; or to leave them out, give "
            f"--max-bad-samples {photos}."
        )
    others = abbreviate((f"{count:,} {kind}" for kind, count in Counter(listing.left_out).most_common()), most=10)
    if not len(listing.paths):
        cure = f"Expected {root}/CLASS/IMAGE.jpg. Unpack an archive, or give that file."
        if photos:
            cure = "To read HEIC photos, `pip install pillow-heif`."
        raise UserError(f"{root} holds no images ({', '.join(EXTENSIONS)}), only {others or 'folders'}. {cure}")
    if others:
        log.info(f"{root}: left out what is no sample: {others}.")
    return listing


def class_names(listing: Listing) -> list[str]:
    """The top folders that hold images.

    They are sorted as text ("10" before "2"), as torchvision's ImageFolder does: pretrained heads rely on that order.
    """
    return sorted({nfc(top) for top, count in zip(listing.tops, listing.counts, strict=True) if top and count})


def labelled_images(
    root: AnyPath, config: DataConfig, train: Table | None = None, decides_classes: bool = False
) -> Table:
    """The images in `root/CLASS/`, or those that an annotation file labels.

    Args:
        root: One split's folder.
        config: The run's data settings.
        train: The training split, if `root` is another split of the same data.
        decides_classes: Whether the model gets its classes from this folder.

    Raises:
        Unlabelled: There are neither class folders nor an annotation file.
    """
    listing = list_some_images(root, config)
    classes = class_names(listing)
    label_file = annotations.find_annotations(root) if len(classes) <= 1 else None
    if not label_file and not classes and annotations.is_imagenets(listing.paths[0]):
        label_file = annotations.find_imagenet_labels(root)
    if label_file:
        return annotations.annotated_images(root, listing.paths, label_file)

    known_classes = (train.classes or ()) if train else classes
    if not classes or _is_placeholder(classes, known_classes):
        raise Unlabelled(
            f"{root} has images but no folder per class. Sort them into {root}/CLASS/, or list their labels "
            "in a CSV file and give that as --data."
        )
    twins = lookalikes(classes)
    if twins and not all(is_listed_class(name, config) for name in twins):
        doubt(
            f"{root}: the folders {twins[0]!r} and {twins[1]!r} differ only by case or spacing. Merge them; or, if "
            "they are two classes, list both in --classes FILE."
        )
    empty_folders = sorted({nfc(top) for top in listing.tops[1:]}.difference(classes, known_classes))
    if empty_folders:
        log.info(f"{root}: left out folders without images: {abbreviate(empty_folders)}.")

    label_of_folder = np.searchsorted(classes, [nfc(top) for top in listing.tops[1:]])
    labels = np.repeat(label_of_folder, listing.counts[1:]).astype(np.int64)
    paths = listing.paths
    loose = int(listing.counts[0])
    if loose:
        names = abbreviate(itertools.islice(paths, loose))
        log.info(f"{root}: left out {loose:,} image(s) in no class's folder: {names}.")
        paths = Strings.of(itertools.islice(paths, loose, None))
    if decides_classes and len(classes) == 1 and train is None and not is_listed_class(classes[0], config):
        _refuse_wrapper(root, paths)
    return image_files(root, [paths], labels, classes)


def _is_placeholder(classes: Sequence[str], known_classes: Sequence[str]) -> bool:
    """Whether these are folders such as `test/images/`, which share no name with the training set's classes."""
    return classes[0].lower() in _PLACEHOLDER_CLASSES and set(classes).isdisjoint(known_classes)


def _refuse_wrapper(root: AnyPath, paths: Strings) -> None:
    """Catch `root/images/CLASS/`, whose one folder is no class but holds them. `paths` are all under that folder."""
    folders = {posixpath.dirname(path) for path in paths}
    wrapper = posixpath.commonpath(list(folders))
    inner = {folder.removeprefix(f"{wrapper}/").partition("/")[0] for folder in folders - {wrapper}}
    if len(inner) > 1:
        raise UserError(
            f"{root} is read as one class, since all its images are under {wrapper}, in {abbreviate(sorted(inner))}. "
            f"If those are the classes or the splits, name the folder that holds them: {root / wrapper}."
        )
