"""Naming all that lies in an image folder and is not read."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping

from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.folder.listing import Listing, is_folder, kind_of_file, visible
from dtrain.data.index.folder.own_output import own_names
from dtrain.data.index.image_files import is_heif_name, is_image_name
from dtrain.data.index.spelling import nfc
from dtrain.errors import abbreviate
from dtrain.runtime.logs import log

HEIF_CURE = "`pip install pillow-heif` lets dtrain read them."


def report_listing(root: AnyPath, listing: Listing) -> None:
    """Name the files and folders under `root` that are no images."""
    other_files, ignored_folders, own_output = listing.left_out
    parts = []
    if other_files:
        parts.append(f"other files ({_by_kind(other_files)})")
    if ignored_folders:
        parts.append(f"hidden, system or twice-linked folders ({abbreviate(ignored_folders)})")
    if own_output:
        parts.append(f"dtrain's own output (in {abbreviate(root / folder for folder in own_output)})")
    if parts:
        log.info(f"{root}: left out {'; '.join(parts)}.")

    photos = heif_photos_left_out(listing)
    if photos:
        log.warning(f"{root}: left out {photos:,} HEIC photos. {HEIF_CURE}")


def heif_photos_left_out(listing: Listing) -> int:
    """The number of HEIC and HEIF files that are not among the listing's images."""
    return sum(count for kind, count in listing.left_out.other_files.items() if is_heif_name(kind))


def report_outside_classes(root: AnyPath, listing: Listing, classes: Collection[str]) -> None:
    """Name the images that lie directly in `root`, and the folders there that are not among `classes`."""
    if listing.loose_count:
        _warn_of_loose_images(root, list(itertools.islice(listing.paths, listing.loose_count)), "class")
    holding_output = {folder.partition("/")[0] for folder in listing.left_out.own_output}
    empty_folders = [top for top in listing.tops[1:] if nfc(top) not in classes and top not in holding_output]
    if empty_folders:
        log.warning(f"{root}: folders without images are not classes: {abbreviate(empty_folders)}.")


def report_files_beside_splits(root: AnyPath) -> None:
    """Name the files that lie directly in a folder of splits."""
    names = [entry.name for entry in visible(root) if not is_folder(entry)]
    own = own_names(set(names))
    images = [name for name in names if is_image_name(name) and name not in own]
    if images:
        _warn_of_loose_images(root, images, "split")
    other_files = Counter(kind_of_file(name) for name in names if not is_image_name(name) and name not in own)
    if other_files:
        log.info(f"{root}: left out other files ({_by_kind(other_files)}).")


def _warn_of_loose_images(root: AnyPath, names: list[str], kind_of_folder: str) -> None:
    log.warning(f"{root}: left out {len(names):,} image(s) in no {kind_of_folder}'s folder: {abbreviate(names)}.")


def _by_kind(counts: Mapping[str, int]) -> str:
    """Such as "120 .xml, 1 .txt", the commonest first."""
    return abbreviate((f"{count:,} {kind}" for kind, count in Counter(counts).most_common()), most=8)
