"""Image folders: a folder per class, with or without a folder per split above."""

import re
from pathlib import Path

import numpy as np

from dtrain.config.text_files import read_text
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.folder_index import Listing, is_folder, list_images, visible
from dtrain.data.sources.image_files import EXTENSIONS, ImageFiles
from dtrain.data.sources.spelling import lookalikes, nfc, split_name
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log


class Unlabelled(UserError):
    pass


def open_folder(root: Path, cache_dir: str | None) -> dict[str, Source]:
    folders = split_folders(root)
    if not folders:
        source = _labelled(root, cache_dir)
        beside = split_folders(root.absolute().parent) if split_name(root.absolute().name) in ("val", "test") else {}
        if "train" in beside:  # a class that is absent here must not renumber the others
            classes = _classes(list_images(beside["train"], cache_dir))
            if set(source.classes or ()) < set(classes):
                source.labels = np.searchsorted(classes, source.classes or [])[source.labels]
                source.classes = classes
        return {WHOLE: source}
    splits: dict[str, Source] = {}
    for split in sorted(folders, key=("train", "val", "test").index):
        try:
            splits[split] = _labelled(folders[split], cache_dir, splits.get("train"))
        except Unlabelled:
            if split != "test" or not splits:
                raise
            log.info(f"{folders[split]} has no labels, so it is left out. `dtrain predict` can label it.")
    return splits


def split_folders(root: Path) -> dict[str, Path]:
    """{} unless the folders in `root` are splits rather than classes."""
    folders = [Path(entry.path) for entry in visible(root) if is_folder(entry)]
    named = [(split, folder) for folder in folders if (split := split_name(folder.name))]
    found = dict(named)
    # Beside `car` and `boat`, a `train` without folders of its own is a class.
    nested = "train" in found and any(map(is_folder, visible(found["train"])))
    if len(named) < len(folders) and not nested and len(found) < 2:
        return {}
    if len(found) < len(named):
        twins = abbreviate(folder.name for _, folder in named)
        raise UserError(f"{root} has two folders for one split ({twins}). Name them with --data and --val-data.")
    return found


def unlabelled_folder(root: Path, cache_dir: str | None) -> Source:
    paths = list_images(root, cache_dir).paths
    if not len(paths):
        raise _empty(root)
    return ImageFiles(str(root), [paths], np.zeros(len(paths), np.int64), None)


def _empty(root: Path) -> UserError:
    return UserError(f"{root} holds no images ({', '.join(EXTENSIONS)}). Expected {root}/CLASS/IMAGE.jpg.")


def _classes(listing: Listing) -> list[str]:
    """Sorted as text, as torchvision's ImageFolder does: pretrained heads rely on that order."""
    return sorted({nfc(top) for top, count in zip(listing.tops, listing.counts, strict=True) if top and count})


def _labelled(root: Path, cache_dir: str | None, train: Source | None = None) -> Source:
    listing = list_images(root, cache_dir)
    if not len(listing.paths):
        raise _empty(root)
    classes, loose = _classes(listing), int(listing.counts[0])
    if len(classes) <= 1 and (annotations := _annotations(root)):
        return _annotated(root, listing.paths, annotations)
    known = train.classes or () if train else classes
    if not classes or (classes[0].lower() in ("images", "test", "unknown") and not {*classes} & {*known}):
        raise Unlabelled(
            f"{root} has images but no folder per class. Sort them into {root}/CLASS/, or list their labels "
            "in a CSV file and give that as --data."
        )
    if loose or listing.strays:
        log.info(f"{root}: left out {loose} images outside the classes and {listing.strays} other files.")
    if empty := [top for top in listing.tops[1:] if nfc(top) not in known and nfc(top) not in classes]:
        log.warning(f"{root}: folders without images are not classes: {abbreviate(empty)}.")
    if twins := lookalikes(classes):
        log.warning(f"{root}: {twins[0]!r} and {twins[1]!r} differ only by case or spacing, and are two classes.")
    labels = np.repeat(np.searchsorted(classes, [nfc(top) for top in listing.tops[1:]]), listing.counts[1:])
    paths = Strings.of(listing.paths[n] for n in range(loose, len(listing.paths))) if loose else listing.paths
    return ImageFiles(str(root), [paths], labels.astype(np.int64), classes)


def _annotations(root: Path) -> Path | None:
    """Tiny ImageNet's file, or Kaggle's, which lies beside ILSVRC/Data/CLS-LOC/val."""
    root = root.absolute()
    places = [root / "val_annotations.txt"]
    if split_name(root.name) == "val":
        places += [folder / "LOC_val_solution.csv" for folder in (root, *list(root.parents)[:4])]
    return next((path for path in places if path.is_file()), None)


def _annotated(root: Path, paths: Strings, file: Path) -> Source:
    rows = (re.findall(r'[^\s,;"]+', line) for line in read_text(file, 100_000_000, "label file").split("\n"))
    labels = {Path(row[0]).stem.lower(): row[1] for row in rows if len(row) > 1}
    stems = [Path(paths[n]).stem.lower() for n in range(len(paths))]
    if missing := [paths[n] for n, stem in enumerate(stems) if stem not in labels]:
        raise UserError(f"{file} has no label for {abbreviate(missing)}. Add it, or take the image out of {root}.")
    classes, numbers = np.unique([labels[stem] for stem in stems], return_inverse=True)
    return ImageFiles(str(root), [paths], numbers.astype(np.int64), classes.tolist())
