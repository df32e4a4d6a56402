"""Manifests: a table of image files with their labels, and perhaps their splits.

text_sheet.py or json_sheet.py turns the text into cells, the rules in labels/ read those, and paths.py finds the files.
"""

import os
from collections.abc import Sequence

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.any_path import AnyPath, read_text
from dtrain.data.index.formats import Request
from dtrain.data.index.labels.columns import PATH_TITLES, named_columns
from dtrain.data.index.labels.rows import LabelledRows, label_rows
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.manifest.json_sheet import is_json, read_json
from dtrain.data.index.manifest.paths import Finder
from dtrain.data.index.manifest.text_sheet import read_lines
from dtrain.data.index.table import Strings, Table, image_files, is_heif_name, is_image_name, unlabelled_files
from dtrain.data.sources.base import WHOLE
from dtrain.distributed.world import once_on_each_node
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import track

MAX_BYTES = 1_000_000_000
_UNFINISHED = (".crdownload", ".part", ".download", ".incomplete")  # as browsers and `hf download` name them
_NOT_TEXT = (".zip", ".xlsx", ".xls", ".ods", ".gz", ".parquet", ".pkl", ".pt", ".npz", ".h5", ".7z", ".rar")


def index(request: Request) -> dict[str, Table]:
    """Every rank must call this. Any file that no other format has taken is read as a manifest."""
    if not os.path.isfile(request.path):
        return {}
    path, config = request.path, request.config
    if path.suffix.lower() in _UNFINISHED:
        raise UserError(f"{path} is named as an unfinished download. Let it finish, or download it again.")
    return once_on_each_node(lambda: open_manifest(path, config, request.labelled, request.by_split), request.world)


def open_manifest(path: AnyPath, config: DataConfig, labelled: bool = True, by_split: bool = True) -> dict[str, Table]:
    """A table for each split that a manifest lists, or the one key `WHOLE`.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file, or a text file of `path label` lines.
        config: The run's data settings, which may name the columns, the class list and the images' root.
        labelled: If False, labels are ignored, and `path` may also be a single image.
        by_split: If False, all rows are one table, whatever a split column says.
    """
    if is_image_name(str(path)) and not labelled:
        return {WHOLE: unlabelled_files(path.parent, Strings.of([path.name]))}
    if is_image_name(str(path)) or str(path).lower().endswith(_NOT_TEXT):
        raise UserError(f"{path} is no manifest that dtrain reads. Unpack an archive; save a table as CSV.")
    return tables_of(read_sheet(path, config), path.parent, config, labelled=labelled, by_split=by_split)


def read_sheet(path: AnyPath, config: DataConfig) -> Sheet:
    """The cells of the manifest at `path`."""
    name, text = str(path), read_text(path, MAX_BYTES, "manifest")
    if is_json(text, name):
        return read_json(text, name)
    return read_lines(text, name, config, Finder(config.data_root or path.parent))


def tables_of(sheet: Sheet, folder: AnyPath, config: DataConfig, *, labelled: bool, by_split: bool) -> dict[str, Table]:
    """`open_manifest`, for the cells of a file in `folder`."""
    if not sheet.row_count:
        raise UserError(f"{sheet.name} lists no images. It needs a row for each: a path, then a label.")
    finder = Finder(config.data_root or folder)
    images = [sheet.named(wanted, "--image-field") for wanted in config.image_field]
    images = images or _image_columns(sheet, named_columns(sheet, config, labelled, by_split).unused, finder)
    files = find_files(sheet, images, finder, config, cure="Correct the row, or set --data-root.")
    root = finder.root
    del finder  # it holds the name of every file
    rows = label_rows(sheet, images, config, labelled=labelled, by_split=by_split)
    return tables_of_rows(sheet.name, root, files, rows)


def find_files(sheet: Sheet, images: Sequence[int], finder: Finder, config: DataConfig, cure: str) -> list[list[str]]:
    """For each column of `images`, every row's file as the disk spells it. `cure` is for one that is missing."""
    files = []
    for column in images:
        paths = []
        for row, written in enumerate(track(sheet.full_texts(column), sheet.row_count, "Finding the images")):
            path = finder.find(written)
            if not path and config.max_bad_samples:  # it counts against that budget when it is read
                path = written.replace("\0", "")
            if not path:
                raise sheet.error(row, f"there is no file {written[:300]!r} under {finder.root}. {cure}")
            paths.append(path)
        files.append(paths)

    hashes = np.fromiter(map(hash, zip(*files, strict=True)), np.int64)  # a set of all the paths would be far larger
    distinct, counts = np.unique(hashes, return_counts=True)
    seen = set()
    for row in np.flatnonzero(np.isin(hashes, distinct[counts > 1])).tolist():
        sample = tuple(column[row] for column in files)
        if sample in seen:
            raise sheet.error(row, f"{files[0][row]} is listed a second time. Keep one row.")
        seen.add(sample)
    return files


def tables_of_rows(
    name: str, root: str | AnyPath, files: Sequence[Sequence[str]], rows: LabelledRows
) -> dict[str, Table]:
    """The tables of the sheet `name`, from what `find_files` and `label_rows` found in it."""
    tables = {}
    for split, samples in rows.splits.items():
        paths = [Strings.of(column[row] for row in samples.rows) for column in files]
        table = tables[split] = image_files(root, paths, samples.read.labels, samples.read.classes)
        table.name = name if split == WHOLE else f"{name} ({split})"
        samples.fill(table)
    return tables


def _image_columns(sheet: Sheet, among: Sequence[int], finder: Finder) -> list[int]:
    """The columns of image files' names; or else the one column of ids, which are names without their extensions."""
    with_names = [column for column in among if sheet.mostly(is_image_name, column)]
    if with_names:
        # Beside converted images, a column of HEIC photos names their originals, and is no further channel.
        return [column for column in with_names if not sheet.mostly(is_heif_name, column)] or with_names
    with_ids = sheet.titled(PATH_TITLES, among)
    if len(with_ids) != 1:
        with_ids = [column for column in with_ids or among if sheet.mostly(finder.finds_image, column)]
    if len(with_ids) != 1:
        raise UserError(
            f"{sheet.name}: cannot tell which column holds the image files among {abbreviate(sheet.titles, 20)}. "
            f"Name it with --image-field; or set --data-root, if they are not under {finder.root}."
        )
    return with_ids
