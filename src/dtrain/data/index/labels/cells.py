"""A cell: one value of a table or of a shard's sample, in the form that the rules for labels read."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from dtrain.data.doubts import doubt
from dtrain.data.index.spelling import lookalikes
from dtrain.errors import UserError

Cell = str | tuple[str, ...]  # text, or the items of a list
NESTED = "{...}"  # stands for an object or a list of lists, which no rule reads

_MISSING = {"nan", "n/a", "#n/a", "null", "-", "?", "#ref!", "#value!", "#name?", "#div/0!", "inf", "-inf"}
_TRUTHS = {"true": 1.0, "yes": 1.0, "y": 1.0, "t": 1.0, "false": 0.0, "no": 0.0, "n": 0.0, "f": 0.0}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_CONTROL = re.compile(r"[\x00-\x1f]")
_PUNCTUATION = re.compile(r"[\W_]+")
# A cell in quotes: Excel's `="007"`, `"cat"`, `'cat'`, or the same in curly quotes.
_QUOTED = re.compile(r"""="(.*)"|"(.*)"|'(.*)'|\u201c(.*)\u201d""")
_CLOSING_QUOTES = ('"', "'", "\u201d")
# A table for `str.translate` that deletes byte-order marks, zero-width spaces and word joiners.
_DELETE_INVISIBLE = str.maketrans("", "", "\ufeff\u200b\u2060")


def cell_of(value: Any) -> Cell:
    """A value from JSON or Arrow as a cell: `7` gives "7", `None` gives "", and `["a", 1]` gives ("a", "1")."""
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return tuple(map(_text_of_value, value))
    return _text_of_value(value)


def _text_of_value(value: Any) -> str:
    if isinstance(value, list | dict):
        return NESTED
    if value is None or value != value:  # pandas writes NaN for a missing number
        return ""
    return clean(str(value))


def clean(text: str) -> str:
    """`text` without stray spaces, or the quotes and invisible marks that spreadsheets put around it."""
    if not text.isascii():
        text = text.translate(_DELETE_INVISIBLE)
    text = text.strip()
    if text.endswith(_CLOSING_QUOTES):  # spares most cells the regular expression
        quoted = _QUOTED.fullmatch(text)
        if quoted:
            return quoted[quoted.lastindex or 0].strip()
    return text


def as_text(cell: Cell) -> str:
    """The cell's text. A list's items are joined by bars."""
    return cell if isinstance(cell, str) else "|".join(cell)


def plain_number(text: str) -> float | None:
    """The number in `7`, `-0.5` or `1e-3`. None for any other text, such as `1,5`, `nan` or `1e999`."""
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return None


def number_or_truth(text: str) -> float | None:
    """`plain_number`, which also takes words such as `true` and `no` for 1 and 0."""
    return _TRUTHS.get(text.casefold(), plain_number(text))


def refuse_misspelt(places: Mapping[str, str], listed: Collection[str]) -> None:
    """Refuse class names that are hardly meant, unless `--classes` has `listed` them. `places` says where each is."""
    for name, place in places.items():
        if name.casefold() in _MISSING and name not in listed:
            raise UserError(f"{place}: the label {name!r} marks a missing value. Correct it, or remove the row.")
        if _CONTROL.search(name) and name not in listed:
            doubt(f"{place}: the label {name[:80]!r} holds a control character. Correct it, or list it in --classes.")
    twins = None if listed else lookalikes(places)
    if twins:
        first, second = twins
        doubt(
            f"The labels {first!r} ({places[first]}) and {second!r} ({places[second]}) differ only by case or "
            "spacing, or by stray marks. Spell them alike; or, if they are two classes, list both in --classes FILE."
        )


def title_key(title: str) -> str:
    """The spelling by which titles are compared: "File name" and "file_name" both give "filename"."""
    return _PUNCTUATION.sub("", title.casefold())
