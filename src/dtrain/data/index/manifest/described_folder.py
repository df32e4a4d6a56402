"""An image folder with a metadata file: a manifest whose column `file_name` holds each image's path."""

import posixpath
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.index import manifest
from dtrain.data.index.any_path import AnyPath
from dtrain.data.index.folder import Unlabelled, class_names
from dtrain.data.index.folder.layout import is_listed_class
from dtrain.data.index.folder.listing import list_images
from dtrain.data.index.labels.cells import title_key
from dtrain.data.index.labels.columns import NoLabels, titled_labels
from dtrain.data.index.labels.rows import label_rows
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.manifest.paths import Finder
from dtrain.data.index.spelling import nfc, split_name
from dtrain.data.index.table import Table
from dtrain.errors import UserError, abbreviate, require
from dtrain.runtime.logs import log

_OF_ANOTHER_SPLIT = "\0"  # no path can be this


def read_described(
    root: AnyPath, file: AnyPath, config: DataConfig, by_split: bool, training_file: AnyPath | None
) -> dict[str, Table]:
    """`folder.layout.open_described`, once the `file` of `root` and that of the training split have been found."""
    config = replace(config, data_root=None)  # that is for a manifest, which another flag may name
    listing, finder = list_images(root, config), Finder(root)
    folders = class_names(listing)
    folders_may_label = len(folders) > 1 and not config.label_field
    if folders_may_label and all(is_listed_class(name, config) for name in folders):
        return {}
    try:
        sheet, images = _rows_for(root, file, config)
    except UserError as error:
        if not folders_may_label:
            raise
        doubt(f"{error} Or, if the folders of {root} give the labels, list them in --classes FILE.")
        return {}
    if folders_may_label and not _has_titled_label(sheet, config):  # it has only captions, say
        return {}
    if folders_may_label and not (images and any(map(finder.finds_image, sheet.texts(images[0])))):
        if not _has_folders_as_labels(sheet, folders, config):
            doubt(
                f"{file} has labels other than the folders of {root} ({abbreviate(folders)}), but no column "
                "'file_name' with the images' paths from there. For its labels, name such a column with --image-field. "
                "For the folders, list them in --classes FILE."
            )
        return {}
    if not images:
        raise UserError(
            f"{file} has no column 'file_name', only {abbreviate(sheet.titles, 20)}. "
            "Name the column of images with --image-field."
        )

    if not sheet.row_count:
        raise Unlabelled(f"{file} has no rows for the images in {root}. Add them.")
    not_labels: Collection[str] = ()
    if training_file and not _has_titled_label(sheet, config):
        training_sheet = _read(training_file, config)
        not_labels = training_sheet.titles if _has_titled_label(training_sheet, config) else ()
    try:
        rows = label_rows(sheet, images, config, by_split=by_split, not_labels=not_labels)
    except NoLabels as error:
        raise Unlabelled(str(error)) from None
    files = manifest.find_files(sheet, images, finder, config, cure="Correct the row.")
    tables = manifest.tables_of_rows(str(file), finder.root, files, rows)

    if folders_may_label:
        _refuse_two_readings(file, root, folders, tables.values())
    listed = {nfc(path) for column in files for path in column}
    unlisted = [path for path in listing.paths if nfc(path) not in listed]
    if unlisted and folders_may_label:
        doubt(
            f"{file} lacks {len(unlisted):,} image(s) that their folders could label: {abbreviate(unlisted)}. To leave "
            "those out, name the file's column with --label-field. For the folders, list them in --classes FILE."
        )
    if unlisted:
        log.info(f"{root}: left out {len(unlisted):,} image(s) that {file.name} lacks: {abbreviate(unlisted)}.")
    return tables


def _read(file: AnyPath, config: DataConfig) -> Sheet:
    if not file.name.lower().endswith(".parquet"):
        return manifest.read_sheet(file, config)
    require("pyarrow.parquet", f"Reading {file}")
    from dtrain.data.index.parquet.cells import read_metadata_table

    return replace(read_metadata_table(file).with_class_names(), classes={})


def _rows_for(root: AnyPath, file: AnyPath, config: DataConfig) -> tuple[Sheet, list[int]]:
    """The file's rows for the images under `root`, with their paths from there; and the columns of those paths."""
    sheet = _read(file, config)
    if not sheet.titles:
        raise UserError(f"{file} is empty. Download it or write it again.")
    images = [sheet.named(wanted, "--image-field") for wanted in config.image_field]
    images = images or sheet.titled(["filename"], range(len(sheet.titles)))[:1]
    if file.parent == root or not images:
        return sheet, images
    columns = list(sheet.columns)
    for column in images:
        columns[column] = [_path_within(root.absolute().name, path) for path in sheet.texts(column)]
    own_rows = [row for row, path in enumerate(columns[images[0]]) if path != _OF_ANOTHER_SPLIT]
    return replace(sheet, columns=columns).take(own_rows), images


def _path_within(folder: str, written: str) -> str:
    """A path from above the splits, as one from a split's `folder`. One in no split is kept, to be refused."""
    top, slash, rest = posixpath.normpath(written.replace("\\", "/")).lstrip("/").partition("/")
    if slash and top.casefold() == folder.casefold():
        return rest
    return _OF_ANOTHER_SPLIT if slash and split_name(top) else written


def _has_titled_label(sheet: Sheet, config: DataConfig) -> bool:
    return bool(titled_labels(sheet, range(len(sheet.titles)), config.label_form))


def _has_folders_as_labels(sheet: Sheet, folders: Sequence[str], config: DataConfig) -> bool:
    """Whether a label column holds just the folders' names, or a number for each."""
    for column in titled_labels(sheet, range(len(sheet.titles)), config.label_form):
        labels = set(map(title_key, sheet.values(column)))
        if labels == set(map(title_key, folders)) or (len(labels) == len(folders) and all(map(str.isdecimal, labels))):
            return True
    return False


def _refuse_two_readings(file: AnyPath, root: AnyPath, folders: Sequence[str], tables: Iterable[Table]) -> None:
    """The folders and the file are one reading only if they group the images alike."""
    pairs = set()
    for table in tables:
        for path, label in zip(table.keys[0], table.labels.tolist(), strict=True):
            name = table.classes[label] if table.classes and isinstance(label, int) else str(label)
            pairs.add((path.partition("/")[0], name))
    if not len(pairs) == len({folder for folder, _ in pairs}) == len({name for _, name in pairs}):
        raise UserError(
            f"{file} and the folders of {root} ({abbreviate(folders)}) could each give the labels, and they group the "
            "images differently. For the file, name its column with --label-field. For the folders, list them in "
            "--classes FILE."
        )
