"""The form that every kind of manifest is read into: a header, if there is one, and rows of clean cells."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MAX_COLUMNS = 10_000
HEAD_ROWS = 100  # the rows that are looked at to tell a manifest's layout

# Usual titles of the column of images, as `column_key` spells them, the likeliest first.
PATH_TITLES = (
    "path", "file", "filename", "filepath", "image", "img", "imagepath", "imgpath", "imagename", "imageid", "id",
)  # fmt: skip
LABEL_TITLES = (
    "label", "class", "target", "category", "classname", "labelname", "labels", "cls", "classid", "labelid", "y",
)  # fmt: skip

# What is left out when titles are compared: the space of `File name`, the underscore of `file_name`.
_PUNCTUATION = re.compile(r"[\W_]+")
# A cell in quotes: Excel's `="007"`, `"cat"`, `'cat'`, or the same in curly quotes.
_QUOTED = re.compile(r"""="(.*)"|"(.*)"|'(.*)'|\u201c(.*)\u201d""")
_CLOSING_QUOTES = ('"', "'", "\u201d")
# A table for `str.translate` that deletes byte-order marks, zero-width spaces and word joiners.
_DELETE_INVISIBLE = str.maketrans("", "", "\ufeff\u200b\u2060")

Row = tuple[str, list[str]]  # where it is, such as "line 7", and its cells


class ListCell(str):
    """The text of a cell that a JSON list filled. For tags and vectors, it also keeps the list's `items` apart."""

    items: tuple[str, ...]

    @classmethod
    def of(cls, text: str, items: Sequence[str]) -> "ListCell":
        cell = cls(text)
        cell.items = tuple(items)
        return cell


class Table(NamedTuple):
    """A manifest's cells. The rows are parsed as they are asked for, and can be gone through once.

    Attributes:
        header: The columns' titles, if there are any.
        rows: The rows of data.
        skipped: The captions and comments above the data.
        embedded: In a table that holds its images, their columns. Such a cell is its row's number, and no path.
        declared_label: The column that the file itself declares to be the label.
        declared_image: The column that the file's format declares to hold the images' paths.
    """

    header: list[str] | None
    rows: Iterator[Row]
    skipped: Sequence[Row] = ()
    embedded: Sequence[int] = ()
    declared_label: int | None = None
    declared_image: int | None = None


def column_key(title: str) -> str:
    """The spelling by which titles are compared: "File name" and "file_name" both give "filename"."""
    return _PUNCTUATION.sub("", title.casefold())


def clean_cell(cell: str) -> str:
    """`cell` without stray spaces, or the quotes and invisible marks that spreadsheets put around text."""
    if not cell.isascii():
        cell = cell.translate(_DELETE_INVISIBLE)
    cell = cell.strip()
    if cell.endswith(_CLOSING_QUOTES):  # spares most cells the regular expression
        quoted = _QUOTED.fullmatch(cell)
        if quoted:
            return quoted[quoted.lastindex or 0].strip()
    return cell
