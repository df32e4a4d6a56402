"""Any manifest's text as one table: a header, if it has one, and rows of clean cells."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dtrain.data.sources.image_files import EXTENSIONS, is_image_name
from dtrain.data.sources.spelling import split_name
from dtrain.errors import UserError

MAX_COLUMNS = 10_000
MAX_LINE = 1_000_000
PATH_NAMES = (
    "path", "file", "filename", "filepath", "image", "img", "imagepath", "imgpath", "imagename", "imageid", "id",
)  # fmt: skip
_HEAD = 100  # rows looked at to tell the layout
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060"))
_AFTER_IMAGE = re.compile(rf"""(?<=\S)\.(?:{"|".join(EXTENSIONS)})["']?(?=\s|$)""", re.IGNORECASE)

Row = tuple[str, list[str]]  # where it is ("line 7"), and its cells


class Table(NamedTuple):
    header: list[str] | None
    rows: Iterator[Row]


def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _clean(cell: str) -> str:
    """Without stray spaces, or the quotes and marks that spreadsheets put around text."""
    cell = (cell if cell.isascii() else cell.translate(_INVISIBLE)).strip()
    if (
        len(cell) > 1
        and cell[-1] in "\"'\u201d"
        and (wrapped := re.fullmatch(r"""="(.*)"|"(.*)"|'(.*)'|\u201c(.*)\u201d""", cell))
    ):
        return wrapped[wrapped.lastindex or 0].strip()
    return cell


def read_table(text: str, name: str) -> Table:
    if re.match(r"""\s*(\{\s*["'}/]|\[\s*[\[\]{"'/])""", text) or name.lower().endswith((".json", ".jsonl", ".ndjson")):
        return _from_records(_json_records(text, name), name)
    if re.search(rf"(?m)^[^\n]{{{MAX_LINE}}}", text):
        raise UserError(f"{name} has a line of over {MAX_LINE:,} characters, the limit. Is it a manifest?")
    start = text[: 4 * MAX_LINE].split("\n", _HEAD)[:_HEAD]
    separator = max((",", ";", "\t", "|", None), key=lambda candidate: _fitness(start, candidate))
    lines = (found[0] for found in re.finditer(r"[^\n]*\n|[^\n]+", text))
    rows = (row for row in _split(lines, separator, name) if any(row[1]))
    head = list(itertools.islice(rows, _HEAD))
    first = next((n for n, (_, cells) in enumerate(head) if _is_data(cells)), None)
    if first is None:  # ids without extensions: only a header can tell
        first = next((n + 1 for n, (_, cells) in enumerate(head) if set(map(column_key, cells)) & set(PATH_NAMES)), 0)
    for place, cells in head[:first]:
        if (
            any("/" in cell or "\\" in cell for cell in cells)
            and len(cells) == len(head[min(first, len(head) - 1)][1]) > 1
            and all(cells)
            and not cells[0].startswith("#")
        ):
            raise UserError(
                f"{name}, {place}: this looks like a sample, but names no image file. Correct or remove it."
            )
    # Above the data: titles, then the header, which is the last row there that fills as many columns.
    width = sum(map(bool, head[first][1])) if first < len(head) else 1
    above = [cells for _, cells in head[:first] if max(1, width - 1, min(2, width)) <= sum(map(bool, cells))]
    named = [cells for cells in above if set(map(column_key, cells)) & set(PATH_NAMES)]
    header = (named or (above if separator else []) or [None])[-1]  # type: ignore[list-item]
    return Table(header, itertools.chain(head[first:], rows))


def _is_data(cells: list[str]) -> bool:
    return any(map(is_image_name, cells)) and not cells[0].startswith("# ")


def _fitness(lines: list[str], separator: str | None) -> tuple[int, int, int]:
    """How well a separator parts paths from the rest. Spaces come last, so that they lose ties."""
    try:
        rows = [cells for line in lines for _, cells in _split([line], separator, "")]
    except UserError:
        return -1, 0, 0
    parted = [cells for cells in rows if sum(map(bool, cells)) > 1]
    widths = [len(cells) for cells in parted]
    return sum(map(_is_data, parted)), max(map(widths.count, widths), default=0), separator is not None


def _split(lines: Iterable[str], separator: str | None, name: str) -> Iterator[Row]:
    if separator is None:  # `path label`: the path may hold spaces, so it runs up to its extension
        for number, line in enumerate(lines, 1):
            ends = [0, *(found.end() for found in _AFTER_IMAGE.finditer(line))]
            cells = [line[start:end] for start, end in itertools.pairwise(ends)] + re.findall(
                r'"[^"]*"|\S+', line[ends[-1] :]
            )
            yield f"line {number}", [_clean(cell) for cell in cells]
        return
    reader, number = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t"), 1
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                raise csv.Error(f"it has more than {MAX_COLUMNS:,} columns, the limit")
            if reader.line_num > number and any(
                re.search(rf"\.({'|'.join(EXTENSIONS)})\W", cell, re.IGNORECASE) for cell in cells
            ):
                raise csv.Error("a quote is opened and swallows the next lines")
            yield f"line {number}", [_clean(cell) for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: {error}. Check its quotes.") from None


def _json_records(text: str, name: str) -> Iterator[tuple[str, Any]]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = {}
        for key, value in pairs:
            if key in table:
                raise UserError(f"{name} has the key {key[:200]!r} twice in one object. Keep one.")
            table[key] = value
        return table

    decoder, at, line, values = json.JSONDecoder(object_pairs_hook=without_repeats), 0, 1, []
    try:
        while found := re.compile(r"[^\s\ufeff]").search(text, at):
            line += text.count("\n", at, found.start())
            value, at = decoder.raw_decode(text, found.start())
            values.append((f"line {line}", value))
            line += text.count("\n", found.start(), at)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{name}, line {line}: it nests too deeply. A manifest is a flat list of samples.") from None
    except ValueError as error:
        raise UserError(
            f"{name} is not valid JSON: {error}. JSON has double quotes, and no comments or trailing commas."
        ) from None
    is_one_record = (
        len(values) == 1
        and isinstance(values[0][1], dict)
        and any(isinstance(v, str) and is_image_name(v) for v in values[0][1].values())
    )
    return _unwrapped(values[0][1], {}) if len(values) == 1 and not is_one_record else iter(values)


def _unwrapped(value: Any, extra: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """The records of a list; of an object keyed by path, or by split; or of an object's one list."""
    if isinstance(value, list):
        for number, record in enumerate(value, 1):
            yield f"entry {number}", _as_object(record) | extra
    elif (
        isinstance(value, dict)
        and value
        and not extra
        and all(split_name(k) and isinstance(v, list | dict) for k, v in value.items())
    ):
        for split, part in value.items():
            yield from _unwrapped(part, {"split": split})
    elif isinstance(value, dict):
        lists = [
            part for part in value.values() if isinstance(part, list) and part and isinstance(part[0], dict | list)
        ]
        if len(lists) == 1 and not any(is_image_name(key.strip()) for key in value):
            yield from _unwrapped(lists[0], extra)
            return
        for path, label in value.items():
            yield (
                f"key {path[:200]!r}",
                (label if isinstance(label, dict) else {"label": label}) | {"path": path} | extra,
            )


def _as_object(record: Any) -> dict[str, Any]:
    if isinstance(record, dict):
        return record
    return {str(n): cell for n, cell in enumerate(record if isinstance(record, list) else [record], 1)}


def _from_records(records: Iterator[tuple[str, Any]], name: str) -> Table:
    def flat(record: Any) -> dict[str, str]:
        cells: dict[str, str] = {}
        for key, value in _as_object(record).items():
            if isinstance(value, list) and value and all(isinstance(v, str) and is_image_name(v) for v in value):
                cells |= {f"{column_key(key)}{n}": _clean(path) for n, path in enumerate(value, 1)}
            elif isinstance(value, str | int | float):
                cells[column_key(key)] = _clean(str(value))
            else:
                cells[column_key(key)] = ""
        return cells

    head = [(place, flat(record)) for place, record in itertools.islice(records, _HEAD)]
    header = list(dict.fromkeys(key for _, cells in head for key in cells))
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{name} has more than {MAX_COLUMNS:,} fields, the limit. Is it a manifest?")
    everything = itertools.chain(head, ((place, flat(record)) for place, record in records))
    return Table(header, ((place, [cells.get(key, "") for key in header]) for place, cells in everything))
