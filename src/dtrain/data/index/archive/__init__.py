"""Zip and tar files of image folders, read in place. A member's name never becomes a path on the disk.

An archive is shown to the code in folder/ as a tree of folders, so it gives the data set that it would give unpacked.
This module finds the folder in it where the data starts. path.py is the tree, file.py opens the archive, and
zip_format.py and tar_format.py list its members.
"""

import os
import re

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.index import manifest
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.archive.file import ArchiveFile
from dtrain.data.index.archive.path import ArchivePath
from dtrain.data.index.folder import annotations, index_folder, index_splits, layout
from dtrain.data.index.folder.listing import holds_images, is_folder, visible
from dtrain.data.index.formats import TAR, Request
from dtrain.data.index.shards import index_file
from dtrain.data.index.spelling import SPLITS, split_name
from dtrain.data.index.table import Table, is_image_name
from dtrain.distributed.world import once_on_each_node
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_EXTENSION = rf"(\.zip|{TAR})$"
_IS_ARCHIVE = re.compile(_EXTENSION, re.IGNORECASE)
_IS_PACKED = re.compile(rf"{_EXTENSION}|\.parquet$", re.IGNORECASE)
# An archive that holds one split: `train.zip`, or ImageNet's `ILSVRC2012_img_test_v10102019.tar`.
_OF_A_SPLIT = re.compile(rf"(ILSVRC2012_img_)?(?P<split>[a-z]+)(_v\d{{8}})?{_EXTENSION}", re.IGNORECASE)
# One that may hold more of it, or a split of another name: `train2.zip`, `train_part_2.zip`, `eval.zip`.
_OF_A_FURTHER_PART = re.compile(rf"(train|e?val[a-z]*|holdout|extra)(part|extra|[\d_-])*{_EXTENSION}", re.IGNORECASE)


def index(request: Request) -> dict[str, Table]:
    """The tables of an archive, of a place in one, or of a folder with one for each split. Shards give none."""
    read = _index_split_archives if os.path.isdir(request.path) else _index_archive
    return once_on_each_node(lambda: read(request), request.world)


def _index_archive(request: Request) -> dict[str, Table]:
    path, config = request.path, request.config
    archives = [one for one in (path, *path.parents) if _IS_ARCHIVE.search(one.name) and os.path.isfile(one)]
    top = ArchivePath.top_of(ArchiveFile(archives[0], config)) if archives else None
    if top is None:
        return {}
    if path == archives[0]:
        root = _entered(top, config, enters_splits=False)
        return {} if _is_unlabelled_shard(root) else index_folder(root, request)

    inner_path = str(path.relative_to(archives[0]))
    place = top / inner_path
    if place.is_file():
        return manifest.open_manifest(place, config, request.labelled, request.by_split)
    if not place.is_dir():
        raise UserError(f"{top} has no {inner_path!r}. It holds {abbreviate((one.name for one in visible(top)), 10)}.")
    return index_folder(place, request)


def _index_split_archives(request: Request) -> dict[str, Table]:
    """The tables of a folder whose only data is an archive for each split, as ImageNet's download is."""
    folder, config = request.path, request.config
    entries = visible(folder)
    archives = [entry.name for entry in entries if _IS_ARCHIVE.search(entry.name) and not is_folder(entry)]
    by_split = {split: name for name in archives if (split := _split_of(name))}
    if not by_split or any(entry.name in index_file.NAMES or is_image_name(entry.name) for entry in entries):
        return {}
    if any(holds_images(folder / entry.name) for entry in entries if is_folder(entry)):
        return {}

    roots: dict[str, AnyPath] = {}
    for split in sorted(by_split, key=SPLITS.index):
        top = ArchivePath.top_of(ArchiveFile(folder / by_split[split], config))
        root = top and _entered(top, config, enters_splits=True)
        if not roots and (root is None or _is_unlabelled_shard(root)):  # the first tells what kind they all are
            return {}
        if root is None:
            raise UserError(f"{folder} has both shards and other archives. Name the splits with --data and --val-data.")
        roots[split] = root

    others = [name for name in archives if name not in by_split.values() and not name.startswith(annotations.DEVKIT)]
    for name in others:
        if _split_of(name) or _OF_A_FURTHER_PART.fullmatch(name):
            doubt(f"{folder / name} may belong to the data. Name the archives to read with --data and --val-data.")
    if others:
        log.info(f"{folder}: left out {abbreviate(others)}, since only an archive named train, val or test is a split.")
    return index_splits(roots, request)


def _split_of(archive_name: str) -> str | None:
    named = _OF_A_SPLIT.fullmatch(archive_name)
    return split_name(named["split"]) if named else None


def _entered(top: ArchivePath, config: DataConfig, enters_splits: bool) -> ArchivePath:
    """Go down while one folder holds all the images, unless it is a class or a split, or its labels lie above it."""
    folder = top
    while len(inner := _folders_with_images(folder)) == 1:
        if any(is_image_name(entry.name) for entry in visible(folder)) or _holds_label_file(folder):
            break
        if layout.is_listed_class(inner[0].name, config) or (split_name(inner[0].name) and not enters_splits):
            break
        folder = inner[0]
    if folder.parts:
        log.info(f"{top}: all its images are under {'/'.join(folder.parts)}, so the data is read from there.")
    return folder


def _folders_with_images(folder: ArchivePath) -> list[ArchivePath]:
    return [inner for inner in layout.folders_in(folder) if holds_images(inner)]


def _holds_label_file(folder: ArchivePath) -> bool:
    file = layout.file_in(folder) or annotations.find_annotations(folder)
    return file is not None and file.parent == folder


def _is_unlabelled_shard(root: ArchivePath) -> bool:
    """Whether it is a tar in which neither folders nor a file label the images, as in a shard to predict on."""
    if root.file.is_zip or _folders_with_images(root) or layout.file_in(root) or annotations.find_annotations(root):
        return False
    return not any(annotations.is_imagenets(entry.name) or _IS_PACKED.search(entry.name) for entry in visible(root))
