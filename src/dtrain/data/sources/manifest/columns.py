"""Which of a manifest's columns hold the images, the label and the split."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dtrain.config import DataConfig
from dtrain.data.sources.image_files import is_image_name
from dtrain.data.sources.manifest.table import PATH_TITLES, column_key
from dtrain.data.sources.spelling import split_name
from dtrain.errors import UserError, abbreviate

# Usual titles as `column_key` spells them, the likeliest first.
_LABEL_TITLES = (
    "label", "class", "target", "category", "classname", "labelname", "labels", "cls", "classid", "labelid", "y",
)  # fmt: skip
_SPLIT_TITLES = ("split", "set", "subset", "partition", "phase", "usage")
_ROW_NUMBER_TITLES = ("", "index", "idx", "id", "row", "unnamed0")
_MAX_COLUMN_DIGITS = 5


class Columns(NamedTuple):
    """Positions in a row, from 0.

    Attributes:
        images: One column, or several whose images are stacked as channels.
        label: None if labels are not wanted.
        split: None if the manifest has no splits.
        names: Every column's title, or its number from 1 if there is no header.
    """

    images: list[int]
    label: int | None
    split: int | None
    names: list[str]


def find_columns(
    header: list[str] | None, rows: list[list[str]], config: DataConfig, labelled: bool, name: str
) -> Columns:
    """Take the columns that the user named, and work out the others from their titles and cells.

    Args:
        header: The titles, if the manifest has any.
        rows: The first rows of data.
        config: Holds `--image-field`, `--label-field` and `--split-field`.
        labelled: Whether a label is needed. If several columns could hold it, the user has to choose.
        name: The manifest's path, for messages.
    """
    head = _Head(header, rows, name)
    images = _image_columns(head, config.image_field)
    label = _named_label_column(head, config.label_field)
    unused = [column for column in head.filled if column not in images and column != label]
    split = _split_column(head, config.split_field, unused, label_is_known=label is not None)
    if not labelled:
        label = None
    elif label is None:
        label = _only_label_candidate(head, [column for column in unused if column != split])
    return Columns(images=images, label=label, split=split, names=head.names)


class _Head:
    """The titles and the first cells of a manifest's columns, with ways to look one up."""

    def __init__(self, header: list[str] | None, rows: list[list[str]], manifest: str) -> None:
        self.manifest = manifest
        self.names = header or [str(number) for number in range(1, len(rows[0]) + 1)]
        self.keys = [column_key(title) for title in self.names]
        self.all = range(len(self.names))
        self._cells = [[row[column] for row in rows if column < len(row) and row[column]] for column in self.all]
        self.filled = [column for column in self.all if self._cells[column]]

    def named_by_user(self, wanted: str, flag: str) -> int:
        """The column with the title `wanted`, or else with that number, from 1."""
        if column_key(wanted) in self.keys:
            return self.keys.index(column_key(wanted))
        if wanted.isdecimal() and len(wanted) <= _MAX_COLUMN_DIGITS and 1 <= int(wanted) <= len(self.names):
            return int(wanted) - 1
        raise UserError(f"{flag} {wanted}: {self.manifest} has no such column, only {abbreviate(self.names, 20)}.")

    def titled(self, titles: Iterable[str], among: Sequence[int]) -> int | None:
        """The column of `among` that has the earliest of `titles`, or None."""
        for title in titles:
            found = [column for column in among if self.keys[column] == title]
            if len(found) > 1:
                raise UserError(f"{self.manifest} has two columns called {self.names[found[0]]!r}. Remove one.")
            if found:
                return found[0]
        return None

    def mostly(self, test: Callable[[str], object], column: int) -> bool:
        """Whether more than half of the column's filled cells pass `test`."""
        cells = self._cells[column]
        passing = [cell for cell in cells if test(cell)]
        return len(passing) > len(cells) / 2


def _image_columns(head: _Head, image_fields: Sequence[str]) -> list[int]:
    if image_fields:
        return [head.named_by_user(wanted, "--image-field") for wanted in image_fields]
    with_image_names = [column for column in head.filled if head.mostly(is_image_name, column)]
    if with_image_names:
        return with_image_names
    titled = head.titled(PATH_TITLES, head.filled)  # ids without extensions
    if titled is None:
        raise UserError(
            f"{head.manifest} has no column of image files among {abbreviate(head.names, 20)}. "
            "Name it with --image-field."
        )
    return [titled]


def _named_label_column(head: _Head, label_field: str | None) -> int | None:
    """The column that the user or its own title calls the label."""
    if label_field:
        return head.named_by_user(label_field, "--label-field")
    return head.titled(_LABEL_TITLES, head.all)


def _split_column(head: _Head, split_field: str | None, unused: list[int], label_is_known: bool) -> int | None:
    if split_field:
        return head.named_by_user(split_field, "--split-field")
    titled = head.titled(_SPLIT_TITLES, unused)
    if titled is not None:
        return titled
    if not label_is_known and len(unused) <= 1:  # the last column left is the label, even if it says "train"
        return None
    return next((column for column in unused if head.mostly(split_name, column)), None)


def _only_label_candidate(head: _Head, unused: list[int]) -> int:
    """The one column of `unused` that does not just number the rows."""
    candidates = [column for column in unused if head.keys[column] not in _ROW_NUMBER_TITLES]
    if len(candidates) != 1:
        raise UserError(
            f"{head.manifest}: cannot tell which column holds the label among {abbreviate(head.names, 20)}. "
            "Name it with --label-field."
        )
    return candidates[0]
