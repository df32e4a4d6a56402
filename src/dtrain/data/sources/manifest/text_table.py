"""CSV files and `path label` lists as a table: finding the separator, the header and the first row of data."""

import itertools
import re
from typing import NamedTuple

from dtrain.data.sources.image_files import is_image_name
from dtrain.data.sources.manifest.table import HEAD_ROWS, PATH_TITLES, Row, Table, column_key
from dtrain.data.sources.manifest.text_rows import split_rows
from dtrain.errors import UserError

MAX_LINE = 1_000_000  # characters
_SEPARATORS = (",", ";", "\t", "|", None)  # None stands for spaces
# A line with its newline, if it has one. Unlike `str.split`, this makes no second copy of the whole text.
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# The first MAX_LINE characters of a line that has so many.
_OVERLONG_LINE = re.compile(rf"^[^\n]{{{MAX_LINE}}}", re.MULTILINE)


class _Fit(NamedTuple):
    """How well a separator suits some lines. Of two fits the greater is better, and the earlier fields decide."""

    samples: int  # rows in which it parts an image's name from other cells
    rows_of_one_width: int
    is_not_spaces: bool


def read_text_table(text: str, name: str) -> Table:
    """The table in `text`. Empty rows, and any titles or comments above the header, are dropped.

    `name` is the manifest's path, for messages.
    """
    if _OVERLONG_LINE.search(text):
        raise UserError(f"{name} has a line of over {MAX_LINE:,} characters, the limit. Is it a manifest?")
    separator = _find_separator(text)
    lines = (line[0] for line in _LINE.finditer(text))
    rows = (row for row in split_rows(lines, separator, name) if any(row[1]))

    head = list(itertools.islice(rows, HEAD_ROWS))
    start = _first_data_row(head)
    _refuse_dropping_a_sample(head, start, name)
    return Table(_find_header(head, start, separator), itertools.chain(head[start:], rows))


def _find_separator(text: str) -> str | None:
    first_lines = text[: 4 * MAX_LINE].split("\n", HEAD_ROWS)[:HEAD_ROWS]
    return max(_SEPARATORS, key=lambda separator: _fit(first_lines, separator))


def _fit(lines: list[str], separator: str | None) -> _Fit:
    try:
        # A line at a time, so that a stray quote spoils only its own.
        rows = [cells for line in lines for _, cells in split_rows([line], separator, name="")]
    except UserError:
        return _Fit(samples=-1, rows_of_one_width=0, is_not_spaces=False)
    parted = [cells for cells in rows if _filled_count(cells) > 1]
    widths = [len(cells) for cells in parted]
    return _Fit(
        samples=len([cells for cells in parted if _is_sample(cells)]),
        rows_of_one_width=max((widths.count(width) for width in widths), default=0),
        is_not_spaces=separator is not None,
    )


def _first_data_row(head: list[Row]) -> int:
    """The position in `head` at which the samples start."""
    for position, (_, cells) in enumerate(head):
        if _is_sample(cells):
            return position
    # The images are ids without extensions, so only a header can tell.
    for position, (_, cells) in enumerate(head):
        if _has_path_title(cells):
            return position + 1
    return 0


def _refuse_dropping_a_sample(head: list[Row], start: int, name: str) -> None:
    """The rows above `start` are dropped. Refuse if one has a path and the shape of the data."""
    for place, cells in head[:start]:
        _, data_cells = head[min(start, len(head) - 1)]
        has_path = any("/" in cell or "\\" in cell for cell in cells)
        is_shaped_like_data = len(cells) > 1 and len(cells) == len(data_cells) and all(cells)
        if has_path and is_shaped_like_data and not cells[0].startswith("#"):
            raise UserError(
                f"{name}, {place}: this looks like a sample, but names no image file. Correct or remove it."
            )


def _find_header(head: list[Row], start: int, separator: str | None) -> list[str] | None:
    """The last row above the data that is about as wide as the data, preferring one with a title for the images."""
    data_width = _filled_count(head[start][1]) if start < len(head) else 1
    # One title may be missing, as pandas leaves out that of its index. But a lone cell is a caption, not a header.
    least_width = data_width - 1 if data_width > 2 else data_width
    candidates = [cells for _, cells in head[:start] if _filled_count(cells) >= least_width]
    with_path_title = [cells for cells in candidates if _has_path_title(cells)]
    if with_path_title:
        return with_path_title[-1]
    if candidates and separator is not None:  # split at spaces, any sentence would pass for a header
        return candidates[-1]
    return None


def _is_sample(cells: list[str]) -> bool:
    return any(is_image_name(cell) for cell in cells) and not cells[0].startswith("# ")


def _has_path_title(cells: list[str]) -> bool:
    return any(column_key(cell) in PATH_TITLES for cell in cells)


def _filled_count(cells: list[str]) -> int:
    return len(cells) - cells.count("")
