"""Splitting a text manifest's lines into cells, at a separator or at spaces."""

import csv
import re
from collections.abc import Iterable, Iterator

from dtrain.data.index.image_files import EXTENSIONS
from dtrain.data.index.manifest.table import MAX_COLUMNS, Row, clean_cell
from dtrain.errors import UserError

_ANY_EXTENSION = "|".join(EXTENSIONS)
# The end of an image's path, with its closing quote if it has one: the `.jpg` of `my cat.jpg 3`.
_END_OF_PATH = re.compile(rf"""(?<=\S)\.(?:{_ANY_EXTENSION})["']?(?=\s|$)""", re.IGNORECASE)
# A word, or several in quotes: `3`, `"sea lion"`.
_WORD = re.compile(r'"[^"]*"|\S+')
# An extension with more text behind it: the `.jpg,` of a cell that holds `cat.jpg,3`.
_EXTENSION_INSIDE = re.compile(rf"\.({_ANY_EXTENSION})\W", re.IGNORECASE)


def split_rows(lines: Iterable[str], separator: str | None, name: str) -> Iterator[Row]:
    """The rows of `lines`, read as CSV with `separator`, or split at spaces if that is None. `name` is for messages."""
    if separator is None:
        return _space_separated_rows(lines)
    return _csv_rows(lines, separator, name)


def _space_separated_rows(lines: Iterable[str]) -> Iterator[Row]:
    """Lines of `path label`. A path may hold spaces, so it runs up to its extension."""
    for number, line in enumerate(lines, 1):
        cells = []
        start = 0
        for end_of_path in _END_OF_PATH.finditer(line):
            cells.append(line[start : end_of_path.end()])
            start = end_of_path.end()
        cells += _WORD.findall(line[start:])
        yield f"line {number}", [clean_cell(cell) for cell in cells]


def _csv_rows(lines: Iterable[str], separator: str, name: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
    first_line = 1  # of the row being read, which a quoted cell can stretch over several lines
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise csv.Error(f"it has more than {MAX_COLUMNS:,} columns, the limit")
            spans_lines = reader.line_num > first_line
            if spans_lines and any(_EXTENSION_INSIDE.search(cell) for cell in cells):
                raise csv.Error("a quote is opened and swallows the next lines")
            yield f"line {first_line}", [clean_cell(cell) for cell in cells]
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {first_line}: {error}. Check its quotes.") from None
