"""Image folders: `ROOT/CLASS/IMAGE.jpg`, or `ROOT/SPLIT/CLASS/IMAGE.jpg`.

layout.py tells splits from classes, listing.py finds the images, and classes.py labels them by their folders.
metadata.py, annotations.py and imagenet.py label them by a file. own_output.py knows the files that dtrain wrote. The
folder may be on a disk or in an archive (see archive/).
"""

import os

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.folder import metadata
from dtrain.data.index.folder.classes import Unlabelled, class_names, labelled_images, list_some_images
from dtrain.data.index.folder.layout import choose_splits, split_folders, training_folder_beside
from dtrain.data.index.folder.listing_cache import list_images
from dtrain.data.index.formats import Request
from dtrain.data.index.image_files import unlabelled_files
from dtrain.data.index.spelling import SPLITS
from dtrain.data.index.table import Table
from dtrain.data.sources.base import WHOLE
from dtrain.distributed.per_node import once_on_each_node
from dtrain.runtime.logs import log


def index(request: Request) -> dict[str, Table]:
    if not os.path.isdir(request.path):
        return {}
    return once_on_each_node(lambda: index_folder(request.path, request), request.world)


def index_folder(root: AnyPath, request: Request) -> dict[str, Table]:
    """A table for each split of `root`, which is a folder of classes, or a folder of splits that are such."""
    config = request.config
    if not request.labelled:  # then all the images are one table, however they are arranged, unless a split is wanted
        return index_splits(split_folders(root) if request.split else {}, request) or {WHOLE: _unlabelled(root, config)}
    root = metadata.data_folder(root)
    folders = choose_splits(root, config)
    if folders:
        return index_splits(folders, request)
    described = metadata.open_described(root, config, by_split=True)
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
            described = metadata.open_described(folders[split], config, by_split=False, train=folders.get("train"))
            if described:
                tables[split] = described[WHOLE]
            else:
                decides_classes = _decides_classes(request)
                tables[split] = labelled_images(folders[split], config, tables.get("train"), decides_classes)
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
