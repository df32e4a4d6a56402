"""JSON and JSON Lines manifests as a sheet, with a row for each record and a column for each key.

These all hold the same sample:

    {"path": "a.jpg", "label": "cat"}               JSON Lines: a record on each line
    [{"path": "a.jpg", "label": "cat"}]             a list of records
    [["a.jpg", "cat"]]                              a list of rows
    {"a.jpg": "cat"}                                an object keyed by path
    {"version": 1, "images": [["a.jpg", "cat"]]}    an object with one list of records
    {"train": [["a.jpg", "cat"]]}                   an object keyed by split
    {"cat": ["a.jpg"]}                              an object keyed by class, as Food-101 has
    {"path": ["a.jpg"], "label": ["cat"]}           an object of columns, as pandas writes

COCO's layout, in which `annotations` give the `images` their `categories`, is read too. Any other is refused.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from dtrain.data.index.json_text import parse_json
from dtrain.data.index.labels.cells import Cell, cell_of, title_key
from dtrain.data.index.labels.columns import PATH_TITLES
from dtrain.data.index.labels.sheet import MAX_COLUMNS, Column, Sheet
from dtrain.data.index.spelling import split_name
from dtrain.data.index.table import Strings, is_image_name
from dtrain.errors import UserError, abbreviate

# How JSON starts, or what was meant as JSON: `{"`, `[{`, `[[`, `{'`, `[ // comment`. Not so `[1] cat.jpg,3`.
_JSON_START = re.compile(r"""\s*(\{\s*["'}/]|\[\s*[\[\]{"'/])""")
# A closing and an opening bracket with only a line's end between them, which no single JSON value has.
_JSON_LINES = re.compile(r"[\]}][ \t]*\n[\s\ufeff]*[\[{]")
_LINE = re.compile(r"^.*", re.MULTILINE)  # unlike `str.split`, this makes no second copy of the whole text

Record = tuple[str, Any]  # where it is, such as "entry 7", and its JSON value


def is_json(text: str, name: str) -> bool:
    """Whether the manifest called `name` is meant as JSON, by its extension or by how its `text` starts."""
    return bool(_JSON_START.match(text)) or name.lower().endswith((".json", ".jsonl", ".ndjson"))


def read_json(text: str, name: str) -> Sheet:
    """The table in `text`. `name` is its path."""
    records: Iterable[Record] = ()
    if _JSON_LINES.search(text):
        lines = ((f"line {number}", line[0]) for number, line in enumerate(_LINE.finditer(text), 1) if line[0].strip())
        records = ((place, parse_json(line, f"{name}, {place},")) for place, line in lines)
    elif text.strip():
        records = _records_in(parse_json(text, name), name)
    key_of = functools.cache(title_key)
    columns: dict[str, Column] = defaultdict(Column)
    places: list[str] = []
    for place, record in records:
        cells: dict[str, Cell] = {}
        for title, value in _as_object(record).items():
            if isinstance(value, list) and value and all(map(_is_image_name, value)):  # stacked as channels
                cells |= {f"{key_of(title)}{number}": cell_of(path) for number, path in enumerate(value, 1)}
            else:
                cells[key_of(title)] = cell_of(value)
        for key, cell in cells.items():
            columns[key].pad(len(places))
            columns[key].add(cell)
            if len(columns) > MAX_COLUMNS:
                raise UserError(f"{name} has more than {MAX_COLUMNS:,} fields, the limit. Is it a manifest?")
        places.append(place)
    for column in columns.values():
        column.pad(len(places))
    return Sheet(name, list(columns), list(columns.values()), len(places), Strings.of(places).__getitem__)


def _records_in(document: Any, name: str) -> Iterator[Record]:
    if not isinstance(document, dict):
        return _numbered(document if isinstance(document, list) else [])
    if any(map(_is_image_name, document.values())):  # JSON Lines with one line
        return _numbered([document])
    if any(is_image_name(key.strip()) for key in document):
        return _keyed_by_path(document)
    if all(split_name(key) and isinstance(part, list | dict) for key, part in document.items()):
        return (
            (place, _as_object(record) | {"split": split})
            for split, part in document.items()
            for place, record in _records_in(part, name)
        )
    if _is_keyed_by_column(document):
        columns = {key: _by_row(cells) for key, cells in document.items()}
        rows = next(iter(columns.values()))
        return _numbered([{key: cells.get(row) for key, cells in columns.items()} for row in rows])
    if all(isinstance(paths, list) and all(isinstance(path, str) for path in paths) for paths in document.values()):
        return _numbered([{"path": path, "label": label} for label, paths in document.items() for path in paths])

    lists = [key for key, value in document.items() if _is_list_of_records(value)]
    if {"images", "annotations"} <= set(lists):
        return _numbered(_coco_records(document, name))
    if len(lists) > 1:
        raise UserError(
            f"{name} has several lists ({abbreviate(lists)}), a layout that dtrain does not read. "
            'Write one list of records, such as [{"path": "a.jpg", "label": "cat"}].'
        )
    return _numbered(document[lists[0]]) if lists else _keyed_by_path(document)  # by ids, without extensions


def _numbered(records: list[Any]) -> Iterator[Record]:
    for number, record in enumerate(records, 1):
        yield f"entry {number}", record


def _keyed_by_path(document: dict[str, Any]) -> Iterator[Record]:
    for path, value in document.items():
        fields = value if isinstance(value, dict) else {"label": value}
        yield f"key {path[:200]!r}", fields | {"path": path}


def _coco_records(document: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """A record for each of the `images`, whose label lists its annotations' categories, by name or else by id."""
    try:
        categories = document.get("categories") or []
        category_names = {category["id"]: category["name"] for category in categories if "name" in category}
        if len(set(category_names.values())) < len(categories):
            category_names = {}
        categories_of_image = defaultdict(set)
        for annotation in document["annotations"]:
            categories_of_image[annotation["image_id"]].add(annotation["category_id"])
        images = [(image["file_name"], categories_of_image[image["id"]]) for image in document["images"]]
    except (KeyError, TypeError):
        raise UserError(
            f"{name} has images and annotations in a layout that dtrain does not read. It reads COCO's, in which an "
            "image has an id and a file_name, and an annotation has an image_id and a category_id."
        ) from None
    return [{"path": path, "label": [category_names.get(one, one) for one in found]} for path, found in images]


def _is_keyed_by_column(document: dict[str, Any]) -> bool:
    """Whether the values are equally long columns, and one key is a usual title for the images."""
    if not all(isinstance(cells, list | dict) for cells in document.values()):
        return False
    paths = [_by_row(cells) for key, cells in document.items() if title_key(key) in PATH_TITLES]
    has_paths = bool(paths) and all(isinstance(cell, str | int) for cell in paths[0].values())
    return has_paths and len({len(cells) for cells in document.values()}) == 1


def _by_row(cells: list[Any] | dict[str, Any]) -> dict[Any, Any]:
    return cells if isinstance(cells, dict) else dict(enumerate(cells))


def _is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict | list)


def _is_image_name(value: Any) -> bool:
    return isinstance(value, str) and is_image_name(value)


def _as_object(record: Any) -> dict[str, Any]:
    """`record` with keys. A list's items are numbered from 1, as the columns of a CSV file without a header are."""
    if isinstance(record, dict):
        return record
    items = record if isinstance(record, list) else [record]
    return {str(number): item for number, item in enumerate(items, 1)}
