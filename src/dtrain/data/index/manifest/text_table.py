"""CSV files and `path label` lists as a table: finding the separator, the header and the first row of data."""

import itertools
import re
from typing import NamedTuple

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN
from dtrain.data import format1
from dtrain.data.index.image_files import is_image_name
from dtrain.data.index.manifest.paths import Finder
from dtrain.data.index.manifest.table import HEAD_ROWS, PATH_TITLES, Row, Table, column_key
from dtrain.data.index.manifest.text_rows import split_rows
from dtrain.errors import UserError

MAX_LINE = 1_000_000  # characters
_SEPARATORS = (",", ";", "\t", "|", None)  # None stands for spaces
# A line with its newline, if it has one. Unlike `str.split`, this makes no second copy of the whole text.
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# The first MAX_LINE characters of a line that has so many.
_OVERLONG_LINE = re.compile(rf"^[^\n]{{{MAX_LINE}}}", re.MULTILINE)
# The `","` of a line whose cells are all quoted. Splitting at spaces would part it there too, and keep the comma.
_BETWEEN_QUOTED_CELLS = re.compile(r'[^\s"]"[,;|]"')


class _Fit(NamedTuple):
    """How well a separator suits some lines. Of two fits the greater is better, and the earlier fields decide."""

    samples: int  # rows in which it parts an image's name from other cells
    rows_of_one_width: int
    is_not_spaces: bool


def read_text_table(text: str, name: str, config: DataConfig, finder: Finder) -> Table:
    """The table in `text`, without its empty rows.

    Args:
        text: The manifest's text.
        name: Its path, for messages.
        config: The run's data settings. The row that holds the columns which they name is the header.
        finder: Tells an id such as `f001` from a title, by whether there is such an image.
    """
    if _OVERLONG_LINE.search(text):
        raise UserError(f"{name} has a line of over {MAX_LINE:,} characters, the limit. Is it a manifest?")
    separator = _find_separator(text)
    lines = (line[0] for line in _LINE.finditer(text))
    rows = (row for row in split_rows(lines, separator, name) if any(row[1]))

    head = list(itertools.islice(rows, HEAD_ROWS))
    plain_start = _first_plain_data_row(head)
    header, start = _header_and_start(head, plain_start, separator, config, finder)
    if not format1.rules(config).leading_rows_are_kept:
        if start < plain_start:
            format1.warn(f"{name}: the samples above {head[min(plain_start, len(head) - 1)][0]} are left out.")
        header, start = _find_header(head, plain_start, separator), plain_start
    elif header is None or not _is_known_header(header, config):
        _refuse_dropping_a_sample(head, start, name)
    skipped = [row for row in head[:start] if row[1] is not header]
    return Table(header, itertools.chain(head[start:], rows), skipped)


def _header_and_start(
    head: list[Row], plain_start: int, separator: str | None, config: DataConfig, finder: Finder
) -> tuple[list[str] | None, int]:
    """The header, and the position in `head` of the first row of data. No row that could be a sample lies above it."""
    rows = [cells for _, cells in head]
    position = _named_header(rows, config, finder)
    if position is None:
        start = _first_row_with_a_file(rows, plain_start, finder)
        header = _find_header(head, start, separator)
        if header is None:
            return None, start
        position = next(position for position, cells in enumerate(rows) if cells is header)
        if _repeats_the_data(header, rows[start:]):  # a sample whose file is missing
            return _find_header(head, position, separator), position

    # Below the header everything is data, but for comments, rules such as `---|---`, and captions of one cell.
    start = position + 1
    while start < len(rows) and _is_decoration(rows[start], rows[position], finder):
        start += 1
    return rows[position], start


def _named_titles(config: DataConfig) -> set[str]:
    fields = [*config.image_field, *config.label_field, config.split_field]
    return {column_key(field) for field in fields if field and not field.isdecimal()} - {NO_COLUMN}


def _is_known_header(header: list[str], config: DataConfig) -> bool:
    return _has_path_title(header) or not _named_titles(config).isdisjoint(map(column_key, header))


def _named_header(rows: list[list[str]], config: DataConfig, finder: Finder) -> int | None:
    """The position of the row that holds every title which the user named, above all samples."""
    titles = _named_titles(config)
    if not titles:
        return None
    for position, cells in enumerate(rows):
        if any(is_image_name(cell) and finder.finds_image(cell) for cell in cells):
            return None
        if titles <= set(map(column_key, cells)) and (_filled_count(cells) > 1 or len(rows[-1]) == 1):
            return position
    return None


def _first_row_with_a_file(rows: list[list[str]], plain_start: int, finder: Finder) -> int:
    """The first row that names an image, with its extension or by an id."""
    for position, cells in enumerate(rows):
        if _is_sample(cells):
            return position
        if _has_path_title(cells) or cells[0].startswith("#"):
            continue
        if any(cell and finder.finds_image(cell) for cell in cells) and not _is_column_numbers(cells):
            return position
    return plain_start


def _repeats_the_data(cells: list[str], data: list[list[str]]) -> bool:
    """Whether one of `cells` stands in the same column of the data too, as a label would and a title would not."""
    if _has_path_title(cells) or _is_column_numbers(cells):
        return False
    return any(cell and cell == below for row in data for cell, below in zip(cells, row, strict=False))


def _is_column_numbers(cells: list[str]) -> bool:
    """Whether `cells` are the titles that pandas gives to columns without any: 0, 1, 2."""
    titles = [cell for cell in cells if cell]
    return len(titles) > 1 and titles == [str(number) for number in range(len(titles))]


def _is_decoration(cells: list[str], header: list[str], finder: Finder) -> bool:
    if _is_sample(cells) or any(cell and finder.finds_image(cell) for cell in cells):
        return False
    is_rule = not any(map(column_key, cells))
    is_caption = _filled_count(cells) == 1 and _filled_count(header) > 1
    return cells[0].startswith("#") or is_rule or is_caption


def _find_separator(text: str) -> str | None:
    first_lines = text[: 4 * MAX_LINE].split("\n", HEAD_ROWS)[:HEAD_ROWS]
    return max(_SEPARATORS, key=lambda separator: _fit(first_lines, separator))


def _fit(lines: list[str], separator: str | None) -> _Fit:
    if separator is None:
        lines = [line for line in lines if not _BETWEEN_QUOTED_CELLS.search(line)]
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


def _first_plain_data_row(head: list[Row]) -> int:
    """The position in `head` at which the samples start, as far as the text alone can tell."""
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
