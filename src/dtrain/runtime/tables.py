"""CSV that a spreadsheet opens safely, and JSON that any parser accepts."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
# These start as a formula does, and are none: the classes -1 and ++, and the key -1/7.png.
_NO_FORMULA = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]+|[-+][0-9.]*/[\w./ -]*\.[A-Za-z]\w*")


def to_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """`rows` as UTF-8 CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    A file name that is not valid UTF-8 keeps its original bytes.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow([_escape_formula(cell) for cell in row])
    return text.getvalue().encode(errors="surrogateescape")


def _escape_formula(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) and not _NO_FORMULA.fullmatch(cell):
        return f"'{cell}"
    return cell


def to_json(value: Any, indent: int | None = None) -> str:
    """`value` as strict JSON. NaN and infinity, which Python would write but JSON lacks, become null."""
    return json.dumps(_replace_non_finite(value), indent=indent)


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
