"""From a manifest's rows to its samples: each row is checked, and its files are found."""

import sys
from collections import defaultdict
from collections.abc import Collection

from dtrain.config.labels import LabelForm
from dtrain.data.index.categories import MAX_NAME_LENGTH, Categories
from dtrain.data.index.manifest.columns import Columns
from dtrain.data.index.manifest.paths import Finder
from dtrain.data.index.manifest.split_columns import split_of_row
from dtrain.data.index.manifest.table import ListCell
from dtrain.data.index.spelling import nfc
from dtrain.data.index.strings import Strings
from dtrain.data.index.vector_labels import Written
from dtrain.data.sources.base import WHOLE
from dtrain.errors import UserError


class SampleList:
    """A manifest's samples by split, in the order of its rows.

    Args:
        name: The manifest's path, for messages.
        finder: Finds the files that the rows name.
        columns: Which cells of a row hold what.
        allow_missing: Whether to keep a row whose file does not exist.
        form: What the task takes as a label, if `--task` says.
        root_is_fixed: Whether the format says where the paths start, so that `--data-root` does not.

    Attributes:
        label_places: Each distinct label as it is written, and where it first stands, such as "line 7".
        label_titles: The titles of the label's columns.
    """

    def __init__(
        self,
        name: str,
        finder: Finder,
        columns: Columns,
        *,
        allow_missing: bool,
        form: LabelForm | None,
        root_is_fixed: bool,
    ) -> None:
        self._cure_for_missing = "Correct the row." if root_is_fixed else "Correct the row, or set --data-root."
        self._name = name
        self._columns = columns
        self._allow_missing = allow_missing
        self._finder = finder
        self._required = [*columns.images, *(split.column for split in columns.splits)]
        self._form = form
        self.label_titles = [nfc(columns.names[column]) for column in columns.labels]
        if columns.group is not None:
            self._required.append(columns.group)
        # For the group's column and the fold's, each split's cells.
        self._kept_cells: dict[int, dict[str, list[str]]] = {
            column: defaultdict(list) for column in (columns.group, columns.fold) if column is not None
        }
        # For each column that rivals the label's, the cell that goes with each label, and the label with each cell.
        self._pairings: dict[int, tuple[dict[str, str], dict[str, str]]] = {rival: ({}, {}) for rival in columns.rivals}
        # For each split, a sample's files joined by NUL, and its label. The keys are strings rather than tuples,
        # because the garbage collector would walk a million tuples again and again.
        self._samples: dict[str, dict[str, Written]] = defaultdict(dict)
        self.label_places: dict[Written, str] = {}
        self._distinct: dict[Written, Written] = {}  # so that equal labels are one object, and not one for each row

    def add_row(self, place: str, cells: list[str]) -> None:
        """Add the sample in the row `cells`, or raise a `UserError` that names its `place`."""
        self._check_cells(place, cells)
        split = self._split_of(place, cells)
        for column, kept in self._kept_cells.items():
            cell = cells[column] if column < len(cells) else ""  # a test row needs no fold
            kept[split].append(sys.intern(cell[:MAX_NAME_LENGTH]))
        files = [self._find_file(place, cells[column]) for column in self._columns.images]
        joined_files = "\0".join(files)
        for listed in self._samples.values():
            if joined_files in listed:
                raise self._error(place, f"{files[0]} is listed a second time. Keep one row.")
        label = self._label_of(place, cells)
        self._samples[split][joined_files] = self._distinct.setdefault(label, label)
        self.label_places.setdefault(label, place)

    def groups_and_folds(self, split: str) -> tuple[Categories | None, Categories | None]:
        """Each sample's group and its fold. Either is None unless a flag names its column."""
        return self._categories(split, self._columns.group), self._categories(split, self._columns.fold)

    def _categories(self, split: str, column: int | None) -> Categories | None:
        if column is None:
            return None
        return Categories.of(self._columns.names[column], self._kept_cells[column][split])

    def splits(self) -> list[str]:
        """The splits that have samples."""
        return sorted(self._samples)

    def labels(self, split: str) -> Collection[Written]:
        """Each sample's label, as it is written."""
        return self._samples[split].values()

    def paths(self, split: str) -> list[Strings]:
        """For each image column, every sample's file."""
        return [
            Strings.of(joined_files.split("\0")[number] for joined_files in self._samples[split])
            for number in range(len(self._columns.images))
        ]

    def _check_cells(self, place: str, cells: list[str]) -> None:
        names = self._columns.names
        if any(cells[len(names) :]):
            raise self._error(
                place, f"{len(cells)} cells where {len(names)} are expected. Quote cells that hold a separator."
            )
        for column in self._required:
            if not _cell(cells, column):
                raise self._error(place, f"column {names[column]!r} is empty. Fill it in, or remove the row.")

    def _label_of(self, place: str, cells: list[str]) -> Written:
        columns = self._columns.labels
        if not columns:
            return "0"
        if len(columns) > 1:
            return tuple(_cell(cells, column) for column in columns)
        cell = _cell(cells, columns[0])
        label: Written = nfc(str(cell))
        if isinstance(cell, ListCell) and (self._form == "tags" or (self._form == "numbers" and len(cell.items) > 1)):
            label = cell.items
        elif not cell and self._form != "tags":
            raise self._error(
                place,
                f"column {self.label_titles[0]!r} is empty. Fill it in, or remove the row. If it lists tags, or "
                "marks one tag with 1 and 0, give --task multi-label.",
            )
        self._check_rivals(place, cells, columns[0])
        return label

    def _split_of(self, place: str, cells: list[str]) -> str:
        if not self._columns.splits:
            return WHOLE
        try:
            return split_of_row(cells, self._columns.splits)
        except UserError as error:
            raise self._error(place, str(error)) from None

    def _check_rivals(self, place: str, cells: list[str], label_column: int) -> None:
        """Two likely label columns are one reading only while they agree, as `class_id` and `class_name` do."""
        label = _cell(cells, label_column)
        for column, (cell_of_label, label_of_cell) in self._pairings.items():
            cell = _cell(cells, column)
            if cell_of_label.setdefault(label, cell) != cell or label_of_cell.setdefault(cell, label) != label:
                first, second = self._columns.names[label_column], self._columns.names[column]
                raise self._error(
                    place,
                    f"the columns {first!r} and {second!r} could each hold the label, and they group the rows "
                    "differently. Name one with --label-field.",
                )

    def _find_file(self, place: str, cell: str) -> str:
        path = self._finder.find(cell)
        if not path and self._allow_missing:
            path = cell.replace("\0", "")
        if not path:
            raise self._error(
                place,
                f"there is no file {cell[:300]!r} under {self._finder.root}. {self._cure_for_missing}",
            )
        return path

    def _error(self, place: str, problem: str) -> UserError:
        return UserError(f"{self._name}, {place}: {problem}")


def _cell(cells: list[str], column: int) -> str:
    """A row may leave out its last cells if they are empty."""
    return cells[column] if column < len(cells) else ""
