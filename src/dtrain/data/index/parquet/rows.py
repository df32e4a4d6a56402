"""The labels of Arrow tables, by a manifest's rules and with the classes that the `datasets` library has stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from dtrain.config import DataConfig
from dtrain.data.index import manifest
from dtrain.data.index.class_list import class_list_of
from dtrain.data.index.manifest.table import LABEL_TITLES, Row, Table, column_key
from dtrain.data.index.parquet import cells
from dtrain.data.sources.base import Source
from dtrain.data.store.table_source import TableSource
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

_UNLABELLED = ("", "-1")  # the hub marks a sample without a label by -1


@dataclass(frozen=True)
class Part:
    """The small columns of one Parquet file or one dataset, and what messages call it."""

    name: str
    columns: pa.Table


class Rows:
    """Some tables' rows as a manifest's.

    Args:
        parts: The columns that were read of each part.
        titles: The columns to show, in order.
        images: Those of them that hold the images.
        classes: The names of the classes, for each column that holds class numbers.
    """

    def __init__(
        self, parts: Sequence[Part], titles: list[str], images: list[str], classes: dict[str, list[str]]
    ) -> None:
        self._parts = parts
        self._titles = titles
        self._images = images
        self._classes = {title: names for title, names in classes.items() if title in titles}

    def as_sources(
        self,
        name: str,
        folder: Path,
        config: DataConfig,
        labelled: bool,
        by_split: bool,
        training_label: str | None,
    ) -> dict[str, Source]:
        """A source for each split that a column gives, or one for all rows; or none if no row has a label.

        Where the tables hold the images, a sample's key is its row's number. Otherwise its path starts from `folder`.
        `training_label` is the `label_column` of the training split, if these rows are another split of its data.
        """
        label = self.label_column(name, config) if labelled else None
        if labelled and label is None and training_label and training_label not in self._titles:
            # A manifest's rules would take whatever column is left.
            log.info(f"{name} lacks the column {training_label!r}, which labels the training set.")
            return {}
        is_list = label is not None and pa.types.is_nested(self._parts[0].columns[label].type)
        if is_list and label in self._classes and not config.label_form:
            config = replace(config, label_form="tags")
        # Class numbers stay numbers here, since a manifest's rules would question names such as "7" and "null".
        numbered = label if label in self._classes and not is_list and config.label_form in (None, "class") else None
        if labelled and self._has_no_labels(label, config):
            return {}

        table = Table(
            header=self._titles,
            rows=self._rows(name, label, numbered),
            embedded=[self._titles.index(title) for title in self._images],
            declared_label=self._titles.index(label) if label in self._classes else None,
        )
        sources = manifest.open_table(table, name, folder, config, labelled=labelled, by_split=by_split)
        if numbered:
            for source in sources.values():
                source.classes = _names_unless_replaced(self._classes[numbered], config)
        return {split: TableSource(table) for split, table in sources.items()}

    def label_column(self, name: str, config: DataConfig) -> str | None:
        """The one column of the label, as far as a flag, the stored features or its title tell."""
        others = [title for title in self._titles if title not in self._images]
        named = config.label_field
        if len(named) > 1:
            return None
        if named:
            if named[0] in others:
                return named[0]
            return next((title for title in others if column_key(title) == column_key(named[0])), None)
        flags = {column_key(flag) for flag in (config.split_field, config.group_field, config.fold_field) if flag}
        declared = [title for title in self._classes if column_key(title) not in flags]
        titled = [title for key in LABEL_TITLES for title in others if column_key(title) == key]
        if titled:
            return next((title for title in titled if title in declared), titled[0])
        if len(declared) > 1:
            raise UserError(
                f"{name} has several columns of classes: {abbreviate(declared)}. Choose with --label-field."
            )
        return declared[0] if declared else None

    def _has_no_labels(self, label: str | None, config: DataConfig) -> bool:
        if label is None:
            return self._titles == self._images
        unlabelled = _UNLABELLED if config.label_form != "numbers" else ("",)
        return all(cell in unlabelled for part in self._parts for cell in cells.cells_of(part.columns[label]))

    def _rows(self, name: str, label: str | None, numbered: str | None) -> Iterator[Row]:
        """The rows, less those that a `label` column with stored classes marks as unlabelled."""
        marks = _UNLABELLED if numbered else ("-1",)  # an empty list of tags is a label
        first_row = 0
        unlabelled = 0
        for part in self._parts:
            count = part.columns.num_rows
            columns = [self._cells(part, title, first_row, numbered) for title in self._titles]
            labels = cells.cells_of(part.columns[label]) if label in self._classes else None
            for row, row_cells in enumerate(zip(*columns, strict=True)):
                if labels and labels[row] in marks:
                    unlabelled += 1
                else:
                    yield f"row {row} of {part.name}", list(row_cells)
            first_row += count
        if unlabelled:
            log.warning(f"{name}: left out {unlabelled:,} of its {first_row:,} rows, which have no label.")

    def _cells(self, part: Part, title: str, first_row: int, numbered: str | None) -> list[str]:
        if title in self._images:
            return [str(row) for row in range(first_row, first_row + part.columns.num_rows)]
        try:
            return cells.cells_of(part.columns[title], None if title == numbered else self._classes.get(title))
        except IndexError:
            raise UserError(
                f"The column {title!r} of {part.name} has a number beyond its {len(self._classes[title])} classes. "
                "Correct the number, or store the missing names."
            ) from None


def _names_unless_replaced(names: list[str], config: DataConfig) -> list[str] | None:
    """`--classes` renames the classes if it has as many others, as WordNet's ids are to ImageNet's words."""
    listed = class_list_of(config)
    if listed and len(listed.names) == len(names) and set(names).isdisjoint(listed.names):
        return None
    return names
