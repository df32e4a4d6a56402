"""Labelling one split's images by the folders that they are in."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dtrain.data.sources.base import Source
from dtrain.data.sources.folder.annotations import annotated_images, find_annotations
from dtrain.data.sources.folder.listing import Listing
from dtrain.data.sources.folder.listing_cache import list_images
from dtrain.data.sources.image_files import EXTENSIONS, ImageFiles
from dtrain.data.sources.spelling import lookalikes, nfc
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_PLACEHOLDER_CLASSES = ("images", "test", "unknown")  # what datasets call the one folder of their unlabelled images


class Unlabelled(UserError):
    """A folder has images, but nothing says which class they are of."""


def list_some_images(root: Path, cache_dir: str | None) -> Listing:
    """List the images under `root`, and refuse a folder that has none."""
    listing = list_images(root, cache_dir)
    if not len(listing.paths):
        raise UserError(f"{root} holds no images ({', '.join(EXTENSIONS)}). Expected {root}/CLASS/IMAGE.jpg.")
    return listing


def class_names(listing: Listing) -> list[str]:
    """The top folders that hold images.

    They are sorted as text ("10" before "2"), as torchvision's ImageFolder does: pretrained heads rely on that order.
    """
    return sorted({nfc(top) for top, count in zip(listing.tops, listing.counts, strict=True) if top and count})


def labelled_images(root: Path, cache_dir: str | None, train: Source | None = None) -> Source:
    """The images in `root/CLASS/`, or those that an annotation file labels.

    Args:
        root: One split's folder.
        cache_dir: Where the listings of large folders are kept.
        train: The training split, if `root` is another split of the same data.

    Raises:
        Unlabelled: There are neither class folders nor an annotation file.
    """
    listing = list_some_images(root, cache_dir)
    classes = class_names(listing)
    if len(classes) <= 1:
        annotations = find_annotations(root)
        if annotations:
            return annotated_images(root, listing.paths, annotations)

    known_classes = (train.classes or ()) if train else classes
    if not classes or _is_placeholder(classes, known_classes):
        raise Unlabelled(
            f"{root} has images but no folder per class. Sort them into {root}/CLASS/, or list their labels "
            "in a CSV file and give that as --data."
        )
    _report_oddities(root, listing, classes, known_classes)

    label_of_folder = np.searchsorted(classes, [nfc(top) for top in listing.tops[1:]])
    labels = np.repeat(label_of_folder, listing.counts[1:]).astype(np.int64)
    paths = listing.paths
    if listing.loose_count:
        paths = Strings.of(itertools.islice(paths, listing.loose_count, None))
    return ImageFiles(str(root), [paths], labels, classes)


def _is_placeholder(classes: Sequence[str], known_classes: Sequence[str]) -> bool:
    """Whether these are folders such as `test/images/`, which share no name with the training set's classes."""
    return classes[0].lower() in _PLACEHOLDER_CLASSES and set(classes).isdisjoint(known_classes)


def _report_oddities(root: Path, listing: Listing, classes: Sequence[str], known_classes: Sequence[str]) -> None:
    """Say what is left out, and which classes look like one."""
    if listing.loose_count or listing.strays:
        log.info(f"{root}: left out {listing.loose_count} images outside the classes and {listing.strays} other files.")
    all_classes = {*classes, *known_classes}
    empty_folders = [top for top in listing.tops[1:] if nfc(top) not in all_classes]
    if empty_folders:
        log.warning(f"{root}: folders without images are not classes: {abbreviate(empty_folders)}.")
    twins = lookalikes(classes)
    if twins:
        log.warning(f"{root}: {twins[0]!r} and {twins[1]!r} differ only by case or spacing, and are two classes.")
