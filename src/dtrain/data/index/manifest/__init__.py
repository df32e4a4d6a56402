"""Manifests: a table of image files with their labels, and perhaps their splits.

A manifest is read in four stages:

1. text_table.py or json_table.py turns its text into a `Table` of cells.
2. columns.py decides which columns hold the images, the label and the split (with split_columns.py and
   label_columns.py).
3. samples.py checks each row, and finds its files on the disk.
4. labels.py decides whether the labels are class names, class numbers or float targets. vectors.py reads
   those of several values.
"""

import itertools
import os
from collections.abc import Collection, Sequence
from typing import cast

from dtrain.config import DataConfig
from dtrain.data import format1
from dtrain.data.index.archive.path import AnyPath, ArchivePath, read_text
from dtrain.data.index.archive.source import image_files, unlabelled_files
from dtrain.data.index.class_list import class_list_of
from dtrain.data.index.image_files import is_image_name
from dtrain.data.index.manifest.columns import find_columns
from dtrain.data.index.manifest.head import Head
from dtrain.data.index.manifest.json_table import is_json, read_json_table
from dtrain.data.index.manifest.labels import are_whole, label_array, read_labels
from dtrain.data.index.manifest.late_columns import LateColumns
from dtrain.data.index.manifest.paths import Finder, RowNumbers
from dtrain.data.index.manifest.samples import SampleList
from dtrain.data.index.manifest.table import HEAD_ROWS, Table
from dtrain.data.index.manifest.text_table import read_text_table
from dtrain.data.index.manifest.vectors import are_vectors, sources_with_vectors
from dtrain.data.index.spelling import numeral
from dtrain.data.index.strings import Strings
from dtrain.data.sources.base import WHOLE, Source
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

MAX_BYTES = 1_000_000_000
_NOT_TEXT = (".zip", ".xlsx", ".xls", ".ods", ".gz", ".pkl", ".pt", ".npz", ".h5", ".7z", ".rar")


def open_manifest(path: AnyPath, config: DataConfig, labelled: bool = True, by_split: bool = True) -> dict[str, Source]:
    """Open a manifest as a source for each split that it lists.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file, or a text file of `path label` lines.
        config: The run's data settings, which may name the columns, the class list and the images' root.
        labelled: If False, labels are ignored, and `path` may also be a single image.
        by_split: If False, all rows are one source, whatever a split column says.
    """
    if is_image_name(str(path)) and not labelled:
        return {WHOLE: unlabelled_files(path.parent, Strings.of([path.name]))}
    late_columns = LateColumns(str(path), config, by_split)
    finder = _finder(path.parent, config)
    table = _read_table(path, config, finder, late_columns)
    samples = _read_samples(table, str(path), config, finder, late_columns, labelled=labelled, by_split=by_split)
    return _as_sources(samples, str(path), finder.root, config)


def read_table(path: AnyPath, config: DataConfig, by_split: bool) -> Table:
    """A manifest's cells, for a caller that looks at them before it calls `open_table`."""
    return _read_table(path, config, _finder(path.parent, config), LateColumns(str(path), config, by_split))


def open_table(
    table: Table, name: str, folder: AnyPath, config: DataConfig, *, labelled: bool, by_split: bool
) -> dict[str, Source]:
    """`open_manifest`, for a `table` that messages call `name`, and whose paths start from `folder`."""
    finder = RowNumbers("") if table.embedded else _finder(folder, config)
    late_columns = LateColumns(name, config, by_split)
    samples = _read_samples(table, name, config, finder, late_columns, labelled=labelled, by_split=by_split)
    return _as_sources(samples, name, finder.root, config)


def _finder(folder: AnyPath, config: DataConfig) -> Finder:
    given = config.data_root or folder
    root = given if isinstance(given, ArchivePath) else os.path.expanduser(given)
    return Finder(root, slash_may_be_root=format1.rules(config).leading_slash_may_be_the_root)


def _as_sources(samples: SampleList, name: str, root: str | ArchivePath, config: DataConfig) -> dict[str, Source]:
    read = sources_with_vectors if are_vectors(samples, config.label_form) else _sources_with_single_labels
    sources = read(samples, root, config, name)
    for split, source in sources.items():
        source.name = name if split == WHOLE else f"{name} ({split})"
        source.groups, source.folds = samples.groups_and_folds(split)
    return sources


def _sources_with_single_labels(
    samples: SampleList, root: str | ArchivePath, config: DataConfig, path: str
) -> dict[str, Source]:
    places = {label: place for label, place in samples.label_places.items() if isinstance(label, str)}
    for label, place in samples.label_places.items():
        if label not in places:
            raise UserError(f"{path}, {place}: the label has {len(label)} values, and the first has one. Correct it.")
    numbers = read_labels(places, _class_names(config, places), config.label_form == "numbers", path)
    if numbers and are_whole(numbers) and not config.label_form and any("." in cell for cell in numbers):
        log.info(
            f"{path}: the labels are whole numbers, so they are taken as classes. --task regression makes them targets."
        )

    sources: dict[str, Source] = {}
    for split in samples.splits():
        labels, classes = label_array(cast(Collection[str], samples.labels(split)), numbers)
        sources[split] = image_files(root, samples.paths(split), labels, classes)
    return sources


def _class_names(config: DataConfig, cells: Collection[str]) -> Sequence[str] | None:
    """The names in `--classes`, unless `cells` are plain numbers, which class_numbers.py matches to the classes."""
    listed = class_list_of(config)
    if listed is None:
        return None
    numerals = [numeral(name) for name in listed.names if numeral(name) is not None]
    is_each_number_one_name = len(set(numerals)) == len(numerals)  # not so with the classes 1 and 01
    are_numbers = all(numeral(cell) is not None for cell in cells)
    if are_numbers and is_each_number_one_name and format1.rules(config).numbers_are_matched_by_name:
        return None
    return listed.as_spelled_in(cells).names


def _read_table(path: AnyPath, config: DataConfig, finder: Finder, late_columns: LateColumns) -> Table:
    name = str(path)
    if is_image_name(name) or name.lower().endswith(_NOT_TEXT):
        raise UserError(f"{path} is no manifest that dtrain reads. Unpack an archive; save a table as CSV.")
    text = read_text(path, MAX_BYTES, "manifest")
    if is_json(text, name):
        return read_json_table(text, name, late_columns.note, as_tags=config.label_form == "tags")
    return read_text_table(text, name, config, finder)


def _read_samples(
    table: Table,
    name: str,
    config: DataConfig,
    finder: Finder,
    late_columns: LateColumns,
    *,
    labelled: bool,
    by_split: bool,
) -> SampleList:
    """Choose the columns from the first rows, then take a sample from every row."""
    head = list(itertools.islice(table.rows, HEAD_ROWS))
    if not head:
        raise UserError(f"{name} lists no images. It needs a row for each: a path, then a label.")
    if table.skipped:
        titles = [f"{place} ({' '.join(cells).strip()[:60]!r})" for place, cells in table.skipped]
        log.warning(f"{name}: skipped as titles or comments: {abbreviate(titles)}.")
    rows = [cells for _, cells in head]
    first_rows = Head(table.header, rows, name, table.embedded, table.declared_label, table.declared_image)
    columns = find_columns(first_rows, config, finder, labelled=labelled, by_split=by_split)
    log.info(f"{name}: {columns.description}")

    # A missing file counts against the budget of bad samples, where there is one.
    samples = SampleList(
        name,
        finder,
        columns,
        allow_missing=bool(config.max_bad_samples),
        form=config.label_form,
        root_is_fixed=table.declared_image is not None,
    )
    for place, cells in itertools.chain(head, late_columns.watching(table.rows, first_rows)):
        samples.add_row(place, cells)
    return samples
