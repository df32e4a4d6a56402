"""From a sheet to its labelled rows, split by split."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.index.categories import Categories
from dtrain.data.index.class_list import class_list_of
from dtrain.data.index.labels import splits
from dtrain.data.index.labels.cells import Cell
from dtrain.data.index.labels.columns import Columns, NoLabels, choose_columns
from dtrain.data.index.labels.sheet import Sheet
from dtrain.data.index.labels.values import Labels, read_labels
from dtrain.data.index.spelling import nfc
from dtrain.data.index.table import Table
from dtrain.data.sources.base import WHOLE, Source
from dtrain.runtime.logs import log

_MINUS_ONE = ("-1", ("-1",))  # how the hub marks a sample without a label
_NO_GROUPS = "If the column holds no groups, give --group-field ignore."


class Split(NamedTuple):
    """The samples of one split. `rows`, int64, are their numbers in the sheet."""

    rows: np.ndarray
    read: Labels
    groups: Categories | None
    folds: Categories | None

    def fill(self, target: Table | Source) -> None:
        """Give `target` these samples' labels, groups and folds."""
        target.labels, target.classes, target.label_form, target.lists_tags, *_ = self.read
        target.groups = self.groups
        target.folds = self.folds


class LabelledRows(NamedTuple):
    """A sheet's `splits`, or the one key `WHOLE`; and the titles of the columns that were left `unused`."""

    splits: dict[str, Split]
    unused: list[str]


def label_rows(
    sheet: Sheet,
    images: Sequence[int],
    config: DataConfig,
    *,
    labelled: bool = True,
    by_split: bool = True,
    not_labels: Collection[str] = (),
) -> LabelledRows:
    """Choose the sheet's columns, say which were chosen, and read every row's label, split, group and fold.

    Args:
        sheet: The cells.
        images: The columns that hold the images or their paths.
        config: The run's data settings, which may name the columns and the classes.
        labelled: If False, every label is 0, and there are no groups or folds.
        by_split: If False, all rows are one split, whatever a column says.
        not_labels: The training set's `unused`, if this is another split of the same data. None of those columns may
            stand in for a label that is withheld.

    Raises:
        NoLabels: Labels are wanted, and the sheet has none.
    """
    named = sheet.with_class_names()
    columns = choose_columns(named, images, config, labelled, by_split, not_labels)
    kept = np.arange(sheet.row_count)
    if len(columns.labels) == 1:
        kept = _rows_with_labels(sheet, columns.labels[0], config)
    if len(kept) < sheet.row_count:
        sheet, named = sheet.take(kept.tolist()), named.take(kept.tolist())
    log.info(f"{sheet.name}: {_describe(named, images, columns)}")

    rows_by_split = splits.rows_of_splits(named, columns.splits) if columns.splits else {WHOLE: np.arange(len(kept))}
    labels = _read_labels(sheet, named, columns.labels, config)
    groups = folds = None
    if columns.group is not None:
        groups = Categories.of(sheet.titles[columns.group], named.full_texts(columns.group, _NO_GROUPS))
    if columns.fold is not None:  # a test row needs no fold
        folds = Categories.of(sheet.titles[columns.fold], named.texts(columns.fold))

    result = {
        split: Split(kept[rows], labels.take(rows), groups and groups.take(rows), folds and folds.take(rows))
        for split, rows in rows_by_split.items()
    }
    return LabelledRows(result, [sheet.titles[column] for column in columns.unused])


def _rows_with_labels(sheet: Sheet, column: int, config: DataConfig) -> np.ndarray:
    """All rows, less those that a column with stored classes marks as unlabelled."""
    title, cells = sheet.titles[column], sheet.columns[column]
    marks: Sequence[Cell] = () if config.label_form == "numbers" and title not in sheet.classes else _MINUS_ONE
    if all(not cell or cell in marks for cell in cells):
        raise NoLabels(
            f"{sheet.name} has no labels: the column {title!r} is empty or -1 in every row. If another holds them, "
            "name it with --label-field."
        )
    if title not in sheet.classes:
        return np.arange(len(cells))
    if not _holds_lists(cells):  # among lists, a blank is an image without tags
        marks = (*marks, "")
    kept = np.flatnonzero([cell not in marks for cell in cells])
    if len(kept) < len(cells):
        log.info(f"{sheet.name}: left out {len(cells) - len(kept):,} of its {len(cells):,} rows, which have no label.")
    return kept


def _read_labels(sheet: Sheet, named: Sheet, columns: Sequence[int], config: DataConfig) -> Labels:
    """`named` is `sheet` with its stored classes' names."""
    if not columns:
        return Labels(np.zeros(sheet.row_count, np.int64))
    stored = None
    if len(columns) == 1:
        cells, stored = sheet.columns[columns[0]], sheet.classes.get(sheet.titles[columns[0]])
        if stored and _holds_lists(cells):
            config = replace(config, label_form=config.label_form or "tags")
        elif stored and config.label_form in (None, "class"):
            return Labels(np.array(cells, np.int64), _unless_renamed(stored, config))
        if config.label_form != "tags":
            named.full_texts(columns[0], "If it lists tags, or marks one tag with 1 and 0, give --task multi-label.")
    titles = [nfc(sheet.titles[column]) for column in columns]
    labels = read_labels([named.columns[column] for column in columns], titles, config, sheet.name, sheet.place)
    if stored and labels.lists_tags:
        return labels._replace(stored_tags=sorted({nfc(name) for name in stored}))
    return labels


def _holds_lists(cells: Sequence[Cell]) -> bool:
    return any(isinstance(cell, tuple) for cell in cells)


def _unless_renamed(stored: Sequence[str], config: DataConfig) -> Sequence[str] | None:
    """`--classes` renames the classes if it has as many others, as WordNet's ids are to ImageNet's words."""
    listed = class_list_of(config)
    if listed and len(listed.names) == len(stored) and set(stored).isdisjoint(listed.names):
        return None
    return stored


def _describe(sheet: Sheet, images: Sequence[int], columns: Columns) -> str:
    parts = [f"the images are in column {sheet.listed(images)}"]
    if len(images) > 1:
        parts = [f"stacking the columns {sheet.listed(images)} as channels (--image-field chooses)"]
    if columns.labels:
        parts.append(f"the label is in column {sheet.listed(columns.labels)}")
    if columns.splits:
        parts.append(f"the split is in column {splits.describe(sheet, columns.splits)}")
    for role, column in (("group", columns.group), ("fold", columns.fold)):
        if column is not None:
            parts.append(f"the {role} is in column {sheet.listed([column])}")
    left_out = f" Left out: {sheet.listed(columns.unused)}." if columns.unused else ""
    return f"{'; '.join(parts)}.{left_out}"
