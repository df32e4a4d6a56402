"""Image folders: `ROOT/CLASS/IMAGE.jpg`, or `ROOT/SPLIT/CLASS/IMAGE.jpg`.

layout.py tells splits from classes, listing.py finds the images, and classes.py and annotations.py label them.
"""

from pathlib import Path

import numpy as np

from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.folder.classes import Unlabelled, class_names, labelled_images, list_some_images
from dtrain.data.sources.folder.layout import split_folders, training_folder_beside
from dtrain.data.sources.folder.listing_cache import list_images
from dtrain.data.sources.image_files import ImageFiles
from dtrain.data.sources.spelling import SPLITS
from dtrain.runtime.logs import log


def open_folder(root: Path, cache_dir: str | None, labelled: bool = True) -> dict[str, Source]:
    """Open a folder of images as a source for each split.

    Args:
        root: A folder of classes, or a folder of splits that are folders of classes.
        cache_dir: Where the listings of large folders are kept.
        labelled: If False, all images under `root` are one source, however they are arranged.
    """
    if not labelled:
        return {WHOLE: ImageFiles.unlabelled(str(root), list_some_images(root, cache_dir).paths)}
    folders = split_folders(root)
    if folders:
        return _open_splits(folders, cache_dir)
    source = labelled_images(root, cache_dir)
    training_folder = training_folder_beside(root)
    if training_folder:
        _adopt_classes(source, class_names(list_images(training_folder, cache_dir)))
    return {WHOLE: source}


def _open_splits(folders: dict[str, Path], cache_dir: str | None) -> dict[str, Source]:
    """A source for each split's folder. A test folder without labels, as competitions have, is left out."""
    sources: dict[str, Source] = {}
    for split in sorted(folders, key=SPLITS.index):
        try:
            sources[split] = labelled_images(folders[split], cache_dir, train=sources.get("train"))
        except Unlabelled:
            if split != "test" or not sources:
                raise
            log.info(f"{folders[split]} has no labels, so it is left out. `dtrain predict` can label it.")
    return sources


def _adopt_classes(source: Source, training_classes: list[str]) -> None:
    """Number `source` by the training set's classes if it has only some: an absent one must not shift the rest."""
    own_classes = source.classes or []
    if set(own_classes) < set(training_classes):
        new_numbers = np.searchsorted(training_classes, own_classes)
        source.labels = new_numbers[source.labels]
        source.classes = training_classes
