"""The Hugging Face hub's image folder, in which `metadata.csv`, `.jsonl` or `.parquet` labels the images.

That file is a manifest whose column `file_name` holds each image's path. It lies in each split's folder, or once
above them all.
"""

import itertools
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace

from dtrain.config import DataConfig
from dtrain.data import format1
from dtrain.data.index import manifest
from dtrain.data.index.archive.path import AnyPath, ArchivePath
from dtrain.data.index.folder.classes import Unlabelled, class_names
from dtrain.data.index.folder.layout import is_listed_class, split_folders
from dtrain.data.index.folder.listing import Listing, holds_images, is_folder, visible
from dtrain.data.index.folder.listing_cache import list_images
from dtrain.data.index.manifest.paths import Finder
from dtrain.data.index.manifest.table import HEAD_ROWS, LABEL_TITLES, Row, Table, column_key
from dtrain.data.index.spelling import nfc, split_name
from dtrain.data.sources.base import Source
from dtrain.errors import UserError, abbreviate, require
from dtrain.runtime.logs import log

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_NO_LABEL = ("", "-1")


def file_in(folder: AnyPath) -> AnyPath | None:
    """The metadata file that lies directly in `folder`, or None."""
    names = [entry.name for entry in visible(folder) if entry.name.lower() in _NAMES and not is_folder(entry)]
    if len(names) > 1:
        raise UserError(f"{folder} has both {names[0]} and {names[1]}. Remove one, or give it as --data.")
    return folder / names[0] if names else None


def data_folder(root: AnyPath, config: DataConfig) -> AnyPath:
    """`root/data`, where a downloaded repository keeps its images and their metadata there; or else `root`."""
    data = root / "data"
    if not format1.rules(config).metadata_files_give_labels or not data.is_dir() or file_in(root):
        return root
    others = [root / entry.name for entry in visible(root) if is_folder(entry) and entry.name != "data"]
    if any(map(holds_images, others)) or not any(map(file_in, (data, *split_folders(data).values()))):
        return root
    log.info(f"{root}: its images and their metadata are in data/, so the data is read from there.")
    return data


def open_described(
    root: AnyPath, config: DataConfig, by_split: bool, train: AnyPath | None = None
) -> dict[str, Source]:
    """The images under `root` with the labels of a metadata file; or {} if their folders are to label them.

    Args:
        root: A folder without splits, or one split's folder.
        config: The run's data settings.
        by_split: Whether a column may divide the images into splits.
        train: The training split's folder, if `root` is a split of the same data.

    Raises:
        Unlabelled: Neither the file nor any folder gives labels, as in a competition's test set.
    """
    file = _file_for(root) if format1.rules(config).metadata_files_give_labels else None
    if file is None:
        return {}
    listing = list_images(root, config)
    folders = class_names(listing)
    if len(folders) > 1 and not config.label_field and all(is_listed_class(name, config) for name in folders):
        return {}
    config = replace(config, data_root=None)  # that is for a manifest, which another flag may name
    try:
        table = _read_table(file, root, config, by_split)
    except UserError as error:
        if len(folders) < 2 or config.label_field:
            raise
        log.warning(f"{error} As it is, the folders of {root} give the labels.")
        return {}

    label = _titled_label(table, config)
    if len(folders) > 1 and label is None and not config.label_field:  # it has only captions, say
        return {}
    head = list(itertools.islice(table.rows, HEAD_ROWS))
    if len(folders) > 1 and not config.label_field and not _names_an_image(head, root):
        log.warning(f"{file} does not name the images by their paths from {root}, so their folders give the labels.")
        return {}
    if not head or len(table.header or ()) < 2 or _are_unlabelled(head, label, root):
        raise Unlabelled(f"{file} has no labels for the images in {root}. Add a column `label`.")
    if label is None and train is not None and train != root:
        _refuse_withheld_label(file, table, train, config)
    table = table._replace(rows=itertools.chain(head, table.rows))
    sources = manifest.open_table(table, str(file), root, config, labelled=True, by_split=by_split)
    if len(folders) > 1 and not config.label_field:
        _refuse_two_readings(file, root, folders, sources.values())
    _report_unlisted(file, root, listing, sources.values())
    return sources


def _file_for(root: AnyPath) -> AnyPath | None:
    own = file_in(root)
    if own is None and split_name(root.absolute().name):
        return file_in(root.absolute().parent)
    return own


def _read_file(file: AnyPath, config: DataConfig, by_split: bool) -> Table:
    if not file.name.lower().endswith(".parquet"):
        return manifest.read_table(file, config, by_split)
    require("pyarrow.parquet", f"Reading {file}")
    from dtrain.data.index.parquet.metadata_table import read_metadata_table

    return read_metadata_table(file)


def _read_table(file: AnyPath, root: AnyPath, config: DataConfig, by_split: bool) -> Table:
    """The file's rows for the images under `root`, with their paths from there."""
    table = _read_file(file, config, by_split)
    if table.header is None and next(table.rows, None) is None:
        raise UserError(f"{file} is empty. Download it or write it again.")
    wanted = config.image_field[0] if config.image_field else "file_name"
    keys = [column_key(title) for title in table.header or ()]
    if column_key(wanted) not in keys:
        raise UserError(
            f"{file} has no column {wanted!r}, only {abbreviate(table.header or ['cells without titles'], 20)}. "
            "Name the column of images with --image-field."
        )
    column = keys.index(column_key(wanted))
    if file.parent != root:
        table = table._replace(rows=_rows_under(root.absolute().name, table.rows, column))
    return table._replace(declared_image=column)


def _rows_under(folder: str, rows: Iterable[Row], column: int) -> Iterator[Row]:
    """All but the rows of the other splits. One that is in no split's folder is kept, to be refused by its line."""
    for place, cells in rows:
        written = cells[column] if column < len(cells) else ""
        top, slash, rest = posixpath.normpath(written.replace("\\", "/")).lstrip("/").partition("/")
        if slash and top.casefold() == folder.casefold():
            yield place, [*cells[:column], rest, *cells[column + 1 :]]
        elif not (slash and split_name(top)):
            yield place, cells


def _titled_label(table: Table, config: DataConfig) -> int | None:
    """The column that `--label-field` or its own title calls the label."""
    keys = [column_key(title) for title in table.header or ()]
    titles: tuple[str, ...] = ("tags", *LABEL_TITLES) if config.label_form == "tags" else LABEL_TITLES
    if len(config.label_field) == 1:
        titles = (column_key(config.label_field[0]),)
    return next((keys.index(title) for title in titles if title in keys), None)


def _names_an_image(head: list[Row], root: AnyPath) -> bool:
    finder = Finder(root if isinstance(root, ArchivePath) else str(root))
    return any(finder.finds_image(cell) for _, cells in head for cell in cells if cell)


def _are_unlabelled(head: list[Row], label: int | None, root: AnyPath) -> bool:
    """Whether this is a test split whose labels are withheld."""
    if label is None or split_name(root.name) != "test":
        return False
    return all(label >= len(cells) or cells[label] in _NO_LABEL for _, cells in head)


def _refuse_withheld_label(file: AnyPath, table: Table, train: AnyPath, config: DataConfig) -> None:
    """Where only the training split has the label's column, none of the columns that they share may stand in for it."""
    training_file = _file_for(train)
    if training_file is None:
        return
    training_table = _read_file(training_file, config, by_split=False)
    titles = training_table.header or []
    label = _titled_label(training_table, config)
    if label is not None and set(table.header or ()) <= set(titles):
        raise Unlabelled(f"{file} lacks the column {titles[label]!r}, which labels the training set. Add it.")


def _refuse_two_readings(file: AnyPath, root: AnyPath, folders: list[str], sources: Iterable[Source]) -> None:
    """The folders and the file are one reading only if they group the images alike."""
    pairs = set()
    for source in sources:
        for index, label in enumerate(source.labels.tolist()):
            name = source.classes[label] if source.classes and isinstance(label, int) else str(label)
            pairs.add((source.key(index).partition("/")[0], name))
    if not len(pairs) == len({folder for folder, _ in pairs}) == len({name for _, name in pairs}):
        raise UserError(
            f"{file} and the folders of {root} ({abbreviate(folders)}) could each give the labels, and they group the "
            "images differently. For the file, name its column with --label-field. For the folders, list them in "
            "--classes FILE."
        )


def _report_unlisted(file: AnyPath, root: AnyPath, listing: Listing, sources: Iterable[Source]) -> None:
    listed = {nfc(source.key(index)) for source in sources for index in range(len(source))}
    unlisted = [path for path in listing.paths if nfc(path) not in listed]
    if unlisted:
        log.warning(f"{root}: left out {len(unlisted):,} image(s) that {file.name} lacks: {abbreviate(unlisted)}.")
