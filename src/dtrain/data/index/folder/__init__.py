"""Image folders: `ROOT/CLASS/IMAGE.jpg`, or `ROOT/SPLIT/CLASS/IMAGE.jpg`.

layout.py tells splits from classes, listing.py finds the images, and classes.py labels them by their folders.
metadata.py, annotations.py and imagenet.py label them by a file. left_out.py names what is not read, such as the files
that own_output.py knows for dtrain's. The folder may be on a disk or in an archive (see archive/).
"""

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.archive.path import AnyPath
from dtrain.data.index.archive.source import unlabelled_files
from dtrain.data.index.folder import metadata
from dtrain.data.index.folder.classes import Unlabelled, class_names, labelled_images, list_some_images
from dtrain.data.index.folder.layout import choose_splits, refuse_parts_as_classes, training_folder_beside
from dtrain.data.index.folder.left_out import report_files_beside_splits
from dtrain.data.index.folder.listing_cache import list_images
from dtrain.data.index.spelling import SPLITS
from dtrain.data.sources.base import WHOLE, Source
from dtrain.runtime.logs import log


def open_folder(root: AnyPath, config: DataConfig, labelled: bool = True, flag: str = "--data") -> dict[str, Source]:
    """Open a folder of images as a source for each split.

    Args:
        root: A folder of classes, or a folder of splits that are folders of classes.
        config: The run's data settings.
        labelled: If False, all images under `root` are one source, however they are arranged.
        flag: The flag that `root` was given with.
    """
    if not labelled:
        return {WHOLE: unlabelled_files(root, list_some_images(root, config).paths)}
    root = metadata.data_folder(root, config)
    folders = choose_splits(root, config)
    if folders:
        report_files_beside_splits(root)
        return open_split_folders(folders, config, flag)
    described = metadata.open_described(root, config, by_split=True)
    if described:
        return described
    decides_classes = _decides_classes(flag, config)
    source = labelled_images(root, config, decides_classes=decides_classes)
    if decides_classes:
        refuse_parts_as_classes(root, source.classes or (), config)
    training_folder = training_folder_beside(root)
    if training_folder:
        _adopt_classes(source, class_names(list_images(training_folder, config)))
    return {WHOLE: source}


def open_split_folders(folders: dict[str, AnyPath], config: DataConfig, flag: str) -> dict[str, Source]:
    """A source for each split's folder. A test folder without labels, as competitions have, is left out."""
    sources: dict[str, Source] = {}
    for split in sorted(folders, key=SPLITS.index):
        try:
            described = metadata.open_described(folders[split], config, by_split=False, train=folders.get("train"))
            if described:
                sources[split] = described[WHOLE]
            else:
                decides_classes = _decides_classes(flag, config)
                sources[split] = labelled_images(folders[split], config, sources.get("train"), decides_classes)
        except Unlabelled:
            if split != "test" or not sources:
                raise
            log.info(f"{folders[split]} has no labels, so it is left out. `dtrain predict` can label it.")
    return sources


def _decides_classes(flag: str, config: DataConfig) -> bool:
    """Whether the model gets its classes from this data. A trained run's config has its head's size."""
    return flag == "--data" and not config.num_classes


def _adopt_classes(source: Source, training_classes: list[str]) -> None:
    """Number `source` by the training set's classes if it has only some: an absent one must not shift the rest."""
    own_classes = source.classes or []
    if set(own_classes) < set(training_classes):
        new_numbers = np.searchsorted(training_classes, own_classes)
        source.labels = new_numbers[source.labels]
        source.classes = training_classes
