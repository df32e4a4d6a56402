"""CSV files and `path label` lists as a sheet: finding the separator, the header and the first row of data."""

import csv
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN
from dtrain.data.index.labels.cells import clean, title_key
from dtrain.data.index.labels.columns import LABEL_TITLES, PATH_TITLES, SUBJECT_TITLES
from dtrain.data.index.labels.sheet import MAX_COLUMNS, Column, Sheet
from dtrain.data.index.manifest.paths import Finder
from dtrain.data.index.table import EXTENSIONS, is_image_name
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log, track

MAX_LINE = 1_000_000  # characters
_TOP_ROWS = 100  # the header must be among these. Every row is then checked against it
_SEPARATORS = (",", ";", "\t", "|", None)  # None stands for spaces
_ANY_EXTENSION = "|".join(EXTENSIONS)
# A line with its newline, if it has one. Unlike `str.split`, this makes no second copy of the whole text.
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# The first MAX_LINE characters of a line that has so many.
_OVERLONG_LINE = re.compile(rf"^[^\n]{{{MAX_LINE}}}", re.MULTILINE)
# The `","` of a line whose cells are all quoted. Splitting at spaces would part it there too, and keep the comma.
_BETWEEN_QUOTED_CELLS = re.compile(r'[^\s"]"[,;|]"')
# The end of an image's path, with its closing quote if it has one: the `.jpg` of `my cat.jpg 3`.
_END_OF_PATH = re.compile(rf"""(?<=\S)\.(?:{_ANY_EXTENSION})["']?(?=\s|$)""", re.IGNORECASE)
# A word, or several in quotes: `3`, `"sea lion"`.
_WORD = re.compile(r'"[^"]*"|\S+')
# An extension with more text behind it: the `.jpg,` of a cell that holds `cat.jpg,3`.
_EXTENSION_INSIDE = re.compile(rf"\.({_ANY_EXTENSION})\W", re.IGNORECASE)
# A title up to a bracket that it does not close: the `Spacing[` of `Spacing[x`.
_UNCLOSED_BRACKET = re.compile(r"[^\[(]*[\[(](?=[^\])]*$)")

Row = tuple[int, list[str]]  # the number of its line, and its cells


def read_lines(text: str, name: str, config: DataConfig, finder: Finder) -> Sheet:
    """The table in `text`, without its empty rows and the titles above it.

    Args:
        text: The manifest's text.
        name: Its path, for messages.
        config: The run's data settings. A row that holds the titles which they name is the header.
        finder: Tells an id such as `f001` from a title, by whether there is such an image.
    """
    if _OVERLONG_LINE.search(text):
        raise UserError(f"{name} has a line of over {MAX_LINE:,} characters, the limit. Is it a manifest?")
    top_lines = [line[0] for line in itertools.islice(_LINE.finditer(text, 0, 4 * MAX_LINE), _TOP_ROWS)]
    separator = max(_SEPARATORS, key=lambda separator: _fit(top_lines, separator))
    rows = (row for row in _split((line[0] for line in _LINE.finditer(text)), separator, name) if any(row[1]))

    top = list(itertools.islice(rows, _TOP_ROWS))
    header, start = _find_header([cells for _, cells in top], separator, config, finder)
    skipped = [f"line {line} ({' '.join(cells).strip()[:60]!r})" for line, cells in top[:start] if cells is not header]
    if skipped:
        log.info(f"{name}: skipped as titles or comments: {abbreviate(skipped)}.")

    titles = _whole_titles(header or []) or [str(number) for number, _ in enumerate(top[start][1] if top else [], 1)]
    columns = [Column() for _ in titles]
    lines = array("q")
    for line, cells in track(itertools.chain(top[start:], rows), None, f"Reading {name}"):
        if any(cells[len(titles) :]):
            raise UserError(
                f"{name}, line {line}: {len(cells)} cells where {len(titles)} are expected. Quote cells that hold a "
                "separator."
            )
        cells += [""] * (len(titles) - len(cells))  # a row may leave out its last cells if they are empty
        for column, cell in zip(columns, cells, strict=False):
            column.add(cell)
        lines.append(line)
    return Sheet(name, titles, columns, len(lines), lambda row: f"line {lines[row]}")


def _whole_titles(header: list[str]) -> list[str]:
    """`Spacing[x,y]` stands over two columns. The second is `Spacing[y]`, and no title of its own such as `y`."""
    titles, opening = [], ""
    for at, cell in enumerate(header):
        titles.append(opening + cell)
        unclosed = _UNCLOSED_BRACKET.match(titles[-1])
        is_closed_later = unclosed and any(later.endswith(("]", ")")) for later in header[at + 1 :])
        opening = unclosed[0] if unclosed and is_closed_later else ""
    return titles


def _split(lines: Iterable[str], separator: str | None, name: str) -> Iterator[Row]:
    if separator is None:
        yield from enumerate(map(_split_at_spaces, lines), 1)
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
    first_line = 1  # of the row being read, which a quoted cell can stretch over several lines
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise csv.Error(f"it has more than {MAX_COLUMNS:,} columns, the limit")
            if reader.line_num > first_line and any(_EXTENSION_INSIDE.search(cell) for cell in cells):
                raise csv.Error("a quote is opened and swallows the next lines")
            yield first_line, [clean(cell) for cell in cells]
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {first_line}: {error}. Check its quotes.") from None


def _split_at_spaces(line: str) -> list[str]:
    """A path may hold spaces, so it runs up to its extension."""
    ends = [0, *(end_of_path.end() for end_of_path in _END_OF_PATH.finditer(line))]
    paths = [line[start:end] for start, end in itertools.pairwise(ends)]
    return [clean(cell) for cell in (*paths, *_WORD.findall(line[ends[-1] :]))]


def _fit(lines: list[str], separator: str | None) -> tuple[int, int]:
    """In how many lines `separator` parts an image's name from other cells, and in how many it gives one width."""
    if separator is None:
        lines = [line for line in lines if not _BETWEEN_QUOTED_CELLS.search(line)]
    try:  # a line at a time, so that a stray quote spoils only its own
        rows = [cells for line in lines for _, cells in _split([line], separator, name="") if _width(cells) > 1]
    except UserError:
        return -1, 0
    widths = [len(cells) for cells in rows]
    return len([cells for cells in rows if _has_image_name(cells)]), max(map(widths.count, widths), default=0)


def _find_header(
    rows: list[list[str]], separator: str | None, config: DataConfig, finder: Finder
) -> tuple[list[str] | None, int]:
    """The header, and the position of the first row of data. No row that could be a sample lies above that."""
    flags = (*config.image_field, *config.label_field, config.split_field)
    named = {title_key(title) for title in flags if title and not title.isdecimal()} - {NO_COLUMN}
    known = {*named, *PATH_TITLES, *LABEL_TITLES, *SUBJECT_TITLES}
    first = next((at for at, cells in enumerate(rows) if _is_sample(cells, named, finder)), None)
    if first is None:  # no file is found, which the first row below any header will report
        titled = [at for at, cells in enumerate(rows) if known & _keys(cells)]
        return (rows[titled[0]], titled[0] + 1) if titled else (None, 0)

    wide = [at for at in range(first) if _is_as_wide(rows[at], rows[first:], separator)]
    titled = [at for at in wide if known & _keys(rows[at])]
    if not titled:
        first = next((at for at in wide if _is_like_data(rows[at], rows[first:])), first)
        titled = [at for at in wide if at < first and separator]  # split at spaces, any sentence would pass for one
    if not titled:
        return None, first
    return rows[titled[-1]], titled[-1] + 1


def _is_sample(cells: list[str], named: set[str], finder: Finder) -> bool:
    """Whether the row names an image, with its extension or by an id. `named` are the titles that flags name."""
    if named and named <= _keys(cells):  # a title may be `left.jpg`, and a label may be `label`
        return any(is_image_name(cell) and finder.finds_image(cell) for cell in cells)
    if _has_image_name(cells):
        return True
    is_header = _keys(cells) & set(PATH_TITLES) or _are_column_numbers(cells)
    return not is_header and not cells[0].startswith("#") and any(cell and finder.finds_image(cell) for cell in cells)


def _is_as_wide(cells: list[str], data: list[list[str]], separator: str | None) -> bool:
    if separator is None:
        return len(cells) in map(len, data)
    # One title may be missing, as pandas leaves out that of its index. But a lone cell is a caption, not a header.
    return _width(cells) >= max(_width(data[0]) - 1, min(_width(data[0]), 2))


def _is_like_data(cells: list[str], data: list[list[str]]) -> bool:
    """Whether this is a sample whose file is missing: it has a path, or a cell that recurs as a label would."""
    if cells[0].startswith("#") or _are_column_numbers(cells):
        return False
    recurs = any(cell and cell == below for row in data for cell, below in zip(cells, row, strict=False))
    return recurs or (all(cells) and any("/" in cell or "\\" in cell for cell in cells))


def _are_column_numbers(cells: list[str]) -> bool:
    """Whether `cells` are the titles that pandas gives to columns without any: 0, 1, 2."""
    titles = [cell for cell in cells if cell]
    return len(titles) > 1 and titles == [str(number) for number in range(len(titles))]


def _has_image_name(cells: list[str]) -> bool:
    return any(map(is_image_name, cells)) and not cells[0].startswith("# ")


def _keys(cells: list[str]) -> set[str]:
    return set(map(title_key, cells)) - {""}


def _width(cells: list[str]) -> int:
    return len(cells) - cells.count("")
