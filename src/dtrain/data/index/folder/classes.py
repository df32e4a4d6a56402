"""Labelling one split's images by the folders that they are in."""

import itertools
import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.index import near_misses
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.folder import imagenet
from dtrain.data.index.folder.annotations import annotated_images, find_annotations, find_imagenet_labels
from dtrain.data.index.folder.layout import is_listed_class
from dtrain.data.index.folder.listing import Listing
from dtrain.data.index.folder.listing_cache import list_images
from dtrain.data.index.image_files import EXTENSIONS, image_files, is_heif_name
from dtrain.data.index.spelling import lookalikes, nfc
from dtrain.data.index.strings import Strings
from dtrain.data.index.table import Table
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_PLACEHOLDER_CLASSES = ("images", "test", "unknown")  # what datasets call the one folder of their unlabelled images


class Unlabelled(UserError):
    """A folder has images, but nothing says which class they are of."""


def list_some_images(root: AnyPath, config: DataConfig) -> Listing:
    """List the images under `root`, name what else is there, and refuse a folder that has none."""
    listing = list_images(root, config)
    photos = sum(count for kind, count in listing.left_out.items() if kind.startswith(".") and is_heif_name(kind))
    if photos and not len(listing.paths):
        raise UserError(f"The only images in {root} are HEIC photos. To read them, `pip install pillow-heif`.")
    if photos > config.max_bad_samples:
        doubt(
            f"{root} holds {photos:,} HEIC photos. To read them, `pip install pillow-heif`; or to leave them out, give "
            f"--max-bad-samples {photos}."
        )
    others = abbreviate((f"{count:,} {kind}" for kind, count in Counter(listing.left_out).most_common()), most=10)
    if not len(listing.paths):
        cure = near_misses.cure_for_folder(root) if isinstance(root, Path) else None
        cure = cure or f"Expected {root}/CLASS/IMAGE.jpg. Unpack an archive that holds other packed files."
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
    if len(classes) <= 1:
        annotations = find_annotations(root)
        if annotations:
            return annotated_images(root, listing.paths, annotations)
    if not classes and imagenet.is_validation_image(listing.paths[0]):
        return annotated_images(root, listing.paths, find_imagenet_labels(root))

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
    if listing.loose_count:
        loose = abbreviate(itertools.islice(paths, listing.loose_count))
        log.info(f"{root}: left out {listing.loose_count:,} image(s) in no class's folder: {loose}.")
        paths = Strings.of(itertools.islice(paths, listing.loose_count, None))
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
