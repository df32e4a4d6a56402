"""JSON and JSON Lines manifests as a table, with a row for each record and a column for each key.

These all hold the same sample:

    {"path": "a.jpg", "label": "cat"}               JSON Lines: a record on each line
    [{"path": "a.jpg", "label": "cat"}]             a list of records
    [["a.jpg", "cat"]]                              a list of rows
    {"a.jpg": "cat"}                                an object keyed by path
    {"version": 1, "images": [["a.jpg", "cat"]]}    an object with one list of records
    {"train": [["a.jpg", "cat"]]}                   an object keyed by split
    {"cat": ["a.jpg"]}                              an object keyed by class
    {"path": ["a.jpg"], "label": ["cat"]}           an object of columns, as pandas writes

COCO's layout, in which `annotations` give the `images` their `categories`, is read too.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from dtrain.data.index.image_files import is_image_name
from dtrain.data.index.manifest.table import (
    HEAD_ROWS,
    LABEL_TITLES,
    MAX_COLUMNS,
    PATH_TITLES,
    ListCell,
    Table,
    clean_cell,
    column_key,
)
from dtrain.data.index.spelling import split_name
from dtrain.errors import UserError, abbreviate

# How JSON starts, or what was meant as JSON: `{"`, `[{`, `[[`, `{'`, `[ // comment`. Not so `[1] cat.jpg,3`.
_JSON_START = re.compile(r"""\s*(\{\s*["'}/]|\[\s*[\[\]{"'/])""")
# The first character of the next value: anything but white space or a byte-order mark.
_VALUE_START = re.compile(r"[^\s\ufeff]")

Record = tuple[str, Any]  # where it is, such as "entry 7", and its JSON value


def is_json(text: str, name: str) -> bool:
    """Whether the manifest called `name` is meant as JSON, by its extension or by how its `text` starts."""
    return bool(_JSON_START.match(text)) or name.lower().endswith((".json", ".jsonl", ".ndjson"))


def read_json_table(text: str, name: str, on_late_key: Callable[[str, str], None], as_tags: bool = False) -> Table:
    """The table in `text`, whose columns are the keys of its first records. `name` is its path, for messages.

    A key that only later records have is no column. `on_late_key` gets it, with the record's place.
    With `as_tags`, an image of COCO's layout may have any number of categories.
    """
    records = ((place, _cells_of(record)) for place, record in _records(text, name, as_tags))
    head = list(itertools.islice(records, HEAD_ROWS))
    header = list(dict.fromkeys(key for _, cells in head for key in cells))
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{name} has more than {MAX_COLUMNS:,} fields, the limit. Is it a manifest?")

    def rows() -> Iterator[tuple[str, list[str]]]:
        known = set(header)
        for place, cells in itertools.chain(head, records):
            for key in cells.keys() - known:
                on_late_key(key, place)
            yield place, [cells.get(key, "") for key in header]

    return Table(header, rows())


def _records(text: str, name: str, as_tags: bool) -> Iterator[Record]:
    values = _parse_values(text, name)
    if len(values) != 1:
        return iter(values)
    _, only = values[0]
    is_one_record = isinstance(only, dict) and any(_is_image_name(value) for value in only.values())
    if is_one_record:
        return iter(values)
    return _records_in(only, name, as_tags, added_fields={})


def _parse_values(text: str, name: str) -> list[Record]:
    """The JSON values that follow one another in `text`, each with the line on which it starts."""

    def refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = {}
        for key, value in pairs:
            if key in fields:
                raise UserError(f"{name} has the key {key[:200]!r} twice in one object. Keep one.")
            fields[key] = value
        return fields

    decoder = json.JSONDecoder(object_pairs_hook=refuse_repeated_keys)
    values = []
    end = 0
    line = 1
    try:
        while found := _VALUE_START.search(text, end):
            start = found.start()
            line += text.count("\n", end, start)
            value, end = decoder.raw_decode(text, start)
            values.append((f"line {line}", value))
            line += text.count("\n", start, end)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{name}, line {line}: it nests too deeply. A manifest is a flat list of samples.") from None
    except ValueError as error:
        raise UserError(
            f"{name} is not valid JSON: {error}. JSON has double quotes, and no comments or trailing commas."
        ) from None
    return values


def _records_in(document: Any, name: str, as_tags: bool, added_fields: dict[str, str]) -> Iterator[Record]:
    """The records in a list or an object, each with `added_fields`: the split, where the document is keyed by it."""
    if isinstance(document, list):
        for number, record in enumerate(document, 1):
            yield f"entry {number}", _as_object(record) | added_fields
        return
    if not isinstance(document, dict):
        return
    if not added_fields and _is_keyed_by_split(document):
        for split, part in document.items():
            yield from _records_in(part, name, as_tags, {"split": split})
        return
    if not any(is_image_name(key.strip()) for key in document):
        records = _records_of_other_layouts(document, name, as_tags)
        if records is not None:
            yield from _records_in(records, name, as_tags, added_fields)
            return
    for path, value in document.items():
        fields = value if isinstance(value, dict) else {"label": value}
        yield f"key {path[:200]!r}", fields | {"path": path} | added_fields


def _records_of_other_layouts(document: dict[str, Any], name: str, as_tags: bool) -> list[Any] | None:
    """The records of an object whose keys are not image files. None if its keys are the images' ids."""
    lists = [key for key, value in document.items() if _is_list_of_records(value)]
    if len(lists) == 1 and not _is_keyed_by_column(document):
        return document[lists[0]]
    if {"images", "annotations"} <= set(lists):
        return _coco_records(document, name, as_tags)
    if _is_keyed_by_column(document):
        columns = {key: _by_row(cells) for key, cells in document.items()}
        rows = next(iter(columns.values()))
        return [{key: cells.get(row) for key, cells in columns.items()} for row in rows]
    if document and all(_is_list_of_text(value) for value in document.values()):
        return [{"path": path, "label": label} for label, paths in document.items() for path in paths]
    if lists:
        raise UserError(
            f"{name} has several lists ({abbreviate(lists)}), a layout that dtrain does not read. "
            'Write one list of records, such as [{"path": "a.jpg", "label": "cat"}].'
        )
    return None


def _coco_records(document: dict[str, Any], name: str, as_tags: bool) -> list[dict[str, Any]]:
    """A record for each of the `images`, whose label is the name of its annotations' category, or else its id."""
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
    if as_tags:
        return [{"path": path, "label": [category_names.get(one, one) for one in found]} for path, found in images]
    records = []
    for path, found in images:
        if not found:
            raise UserError(f"{name}: the image {path!r:.200} has no annotation. Give it one, or remove it.")
        if len(found) > 1:
            raise UserError(
                f"{name}: the annotations look multi-label, or are for detection: the image {path!r:.200} has "
                f"{len(found)} categories. To take them as its tags, give --task multi-label."
            )
        (category,) = found
        records.append({"path": path, "label": category_names.get(category, category)})
    return records


def _is_keyed_by_column(document: dict[str, Any]) -> bool:
    """Whether the values are equally long columns, and one key is a usual title for the images."""
    if not all(isinstance(cells, list | dict) for cells in document.values()):
        return False
    paths = [_by_row(cells) for key, cells in document.items() if column_key(key) in PATH_TITLES]
    has_paths = bool(paths) and all(isinstance(cell, str | int) for cell in paths[0].values())
    return has_paths and len({len(cells) for cells in document.values()}) == 1


def _by_row(cells: list[Any] | dict[str, Any]) -> dict[Any, Any]:
    return cells if isinstance(cells, dict) else dict(enumerate(cells))


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_keyed_by_split(document: dict[str, Any]) -> bool:
    return all(split_name(key) and isinstance(value, list | dict) for key, value in document.items())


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


def _cells_of(record: Any) -> dict[str, str]:
    """A record's cells by column.

    A list of images becomes a column for each, and a list of labels one cell, `a|b`. Other nested values are empty,
    though a list keeps its items for `--label-field` to name.
    """
    cells = {}
    for key, value in _as_object(record).items():
        column = column_key(key)
        if isinstance(value, str | int | float):
            cells[column] = clean_cell(str(value))
        elif isinstance(value, list) and value and all(_is_image_name(item) for item in value):
            for number, path in enumerate(value, 1):
                cells[f"{column}{number}"] = clean_cell(path)
        elif isinstance(value, list):
            items = ["" if item is None else clean_cell(str(item)) for item in value]
            plain = [text for item, text in zip(value, items, strict=True) if isinstance(item, str | int | float)]
            text = "|".join(plain) if column in LABEL_TITLES else ""
            is_flat = not any(isinstance(item, list | dict) for item in value)
            cells[column] = ListCell.of(text, items) if is_flat else text
        else:
            cells[column] = ""
    return cells
