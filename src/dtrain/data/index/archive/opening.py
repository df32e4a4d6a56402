"""From what the user typed to the folder in an archive where the data starts."""

import os
import re
from pathlib import Path

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.archive.file import ArchiveFile
from dtrain.data.index.archive.listing import list_archive
from dtrain.data.index.archive.path import ArchivePath
from dtrain.data.index.archive.tar_format import IsShard
from dtrain.data.index.folder import imagenet, layout
from dtrain.data.index.folder.annotations import find_annotations
from dtrain.data.index.folder.layout import is_listed_class
from dtrain.data.index.folder.listing import holds_images, is_folder, visible
from dtrain.data.index.formats import TAR
from dtrain.data.index.shards import index_file
from dtrain.data.index.spelling import SPLITS, split_name
from dtrain.data.index.table import is_image_name
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_EXTENSION = rf"(\.zip|{TAR})$"
_IS_ARCHIVE = re.compile(_EXTENSION, re.IGNORECASE)
_IS_PACKED = re.compile(rf"{_EXTENSION}|\.parquet$", re.IGNORECASE)
# An archive that holds one split: `train.zip`, or ImageNet's `ILSVRC2012_img_test_v10102019.tar`.
_OF_A_SPLIT = re.compile(rf"(ILSVRC2012_img_)?(?P<split>[a-z]+)(_v\d{{8}})?{_EXTENSION}", re.IGNORECASE)
# One that may hold more of it, or a split of another name: `train2.zip`, `train_part_2.zip`, `eval.zip`.
_OF_A_FURTHER_PART = re.compile(rf"(train|e?val[a-z]*|holdout|extra)(part|extra|[\d_-])*{_EXTENSION}", re.IGNORECASE)


def holds_split_archives(folder: Path) -> bool:
    """Whether the only data in `folder` is an archive for each split, as ImageNet's download is."""
    if not os.path.isdir(folder) or not _split_archives(folder):
        return False
    for entry in visible(folder):
        if entry.name in index_file.NAMES or is_image_name(entry.name):
            return False
        if is_folder(entry) and holds_images(folder / entry.name):
            return False
    return True


def open_archive(path: Path, config: DataConfig) -> ArchivePath | None:
    """The place that `path` names in an archive; or, if it names the archive, the folder where its data starts.

    Returns None if `path` leads to no archive, or names a tar file that is a WebDataset shard.
    """
    archive = _archive_in(path)
    if archive is None:
        return None
    top = _top_of(archive, config)
    if path != archive:
        return _place_in(top, archive, str(path.relative_to(archive)))
    if top is None:
        return None
    root = _entered(top, config, enters_splits=False)
    if _is_shard_after_all(root):
        top.contents.file.discard_copy()
        return None
    _report_entering(top, root)
    return root


def open_split_archives(folder: Path, config: DataConfig) -> dict[str, AnyPath]:
    """The folder where each split's data starts, in the archives of `folder`. There are none if those are shards."""
    by_split = _split_archives(folder)
    roots: dict[str, AnyPath] = {}
    for split in sorted(by_split, key=SPLITS.index):
        archives = by_split[split]
        is_first = not roots  # it tells what kind they all are
        top = _top_of(archives[0], config)
        if top is None and is_first:
            return {}
        if top is None:
            raise UserError(
                f"{archives[0]} is damaged, or is a WebDataset shard among archives of folders. Replace it, or name "
                "the splits with --data and --val-data."
            )
        roots[split] = root = _entered(top, config, enters_splits=True)
        if is_first and _is_shard_after_all(root):
            return {}
        if len(archives) > 1:
            raise UserError(
                f"{folder} has two archives for one split ({abbreviate(path.name for path in archives)}). "
                "Name them with --data and --val-data."
            )
        _report_entering(top, root)
    _report_other_archives(folder, by_split)
    return roots


def _archive_in(path: Path) -> Path | None:
    """The archive that `path` is, or leads through."""
    for candidate in (path, *path.parents):
        if _IS_ARCHIVE.search(candidate.name) and os.path.isfile(candidate):
            return candidate
    return None


def _split_archives(folder: Path) -> dict[str, list[Path]]:
    archives: dict[str, list[Path]] = {}
    for entry in visible(folder):
        named = _OF_A_SPLIT.fullmatch(entry.name)
        split = split_name(named["split"]) if named else None
        if split and not is_folder(entry):
            archives.setdefault(split, []).append(folder / entry.name)
    return archives


def _report_other_archives(folder: Path, by_split: dict[str, list[Path]]) -> None:
    """Name those that are not read, and refuse one such as `train2.zip`."""
    of_splits = {path.name for paths in by_split.values() for path in paths}
    archives = [entry.name for entry in visible(folder) if _IS_ARCHIVE.search(entry.name)]
    others = [name for name in archives if name not in of_splits and not name.startswith(imagenet.DEVKIT)]
    for name in filter(_OF_A_FURTHER_PART.fullmatch, others):
        doubt(f"{folder / name} may belong to the data. Name the archives that you mean with --data and --val-data.")
    if others:
        log.info(f"{folder}: left out {abbreviate(others)}, since only an archive named train, val or test is a split.")


def _top_of(archive: Path, config: DataConfig) -> ArchivePath | None:
    file = ArchiveFile(archive, config)
    try:
        return list_archive(file, config)
    except IsShard:
        file.discard_copy()
        return None


def _place_in(top: ArchivePath | None, archive: Path, inner_path: str) -> ArchivePath:
    if top is None:
        raise UserError(f"{archive} is a WebDataset shard, or is damaged. Give it without /{inner_path}.")
    place = top / inner_path
    if not (place.is_dir() or place.is_file()):
        raise UserError(f"{top} has no {inner_path!r}. It holds {abbreviate((one.name for one in visible(top)), 10)}.")
    return place


def _folders_with_images(folder: ArchivePath) -> list[ArchivePath]:
    return [folder / entry.name for entry in visible(folder) if is_folder(entry) and holds_images(folder / entry.name)]


def _entered(folder: ArchivePath, config: DataConfig, enters_splits: bool) -> ArchivePath:
    """Go down while one folder holds all the images, unless it is a class or a split, or its labels lie above it."""
    while True:
        inner = _folders_with_images(folder)
        has_loose_images = any(is_image_name(entry.name) for entry in visible(folder))
        if len(inner) != 1 or has_loose_images or _holds_label_file(folder):
            return folder
        if is_listed_class(inner[0].name, config) or (split_name(inner[0].name) and not enters_splits):
            return folder
        folder = inner[0]


def _holds_label_file(folder: ArchivePath) -> bool:
    annotations = find_annotations(folder)
    return layout.file_in(folder) is not None or (annotations is not None and annotations.parent == folder)


def _is_shard_after_all(root: ArchivePath) -> bool:
    """Whether it is a tar in which neither folders nor a file label the images, as in a shard to predict on."""
    if root.contents.file.is_zip or _folders_with_images(root) or layout.file_in(root) or find_annotations(root):
        return False
    names = [entry.name for entry in visible(root)]
    return not any(imagenet.is_validation_image(name) or _IS_PACKED.search(name) for name in names)


def _report_entering(top: ArchivePath, root: ArchivePath) -> None:
    if root != top:
        log.info(f"{top}: all its images are under {'/'.join(root.parts)}, so the data is read from there.")
