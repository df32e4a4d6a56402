"""A manifest's label cells as class names, class numbers or float targets. It never guesses."""

import re
from collections.abc import Mapping, Sequence

from dtrain.data.sources.spelling import lookalikes
from dtrain.errors import UserError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_NUMBER_IN_DISGUISE = re.compile(r"[-+\u2212'($\u20ac\u00a3\s]*\d[\d.,'\s]*[%)\u20ac$-]?")
_BLANKS = {"nan", "n/a", "#n/a", "null", "-", "?", "#ref!", "#value!", "#name?", "#div/0!", "inf", "-inf"}


def read_labels(
    places: Mapping[str, str], classes: Sequence[str] | None, regression: bool, name: str
) -> dict[str, float] | None:
    """Each distinct cell's number, or None if the cells are names. `places` says where each first stands."""
    if classes and places.keys() <= set(classes):
        return None
    if blank := next((cell for cell in places if cell.casefold() in _BLANKS), None):
        raise UserError(
            f"{name}, {places[blank]}: the label {blank!r} marks a missing value. Fill it in, or remove the row."
        )
    words = [cell for cell in places if not _NUMBER.fullmatch(cell)]
    if not words:
        numbers = {cell: float(cell) for cell in places}
        if huge := next((cell for cell, number in numbers.items() if abs(number) >= 2**53), None):
            raise UserError(
                f"{name}, {places[huge]}: the label {huge[:40]} is too large. If it is a name, list it in --classes."
            )
        return numbers
    disguised = [cell for cell in words if _NUMBER_IN_DISGUISE.fullmatch(cell)]
    if regression or len(words) < len(places) or len(disguised) == len(words):
        odd = (
            min((disguised or words), key=len)
            if 2 * len(words) <= len(places) or regression or disguised
            else next(c for c in places if c not in words)
        )
        raise UserError(
            f"{name}, {places[odd]}: the label {odd[:80]!r} is unlike the others, or is not a plain number. Write "
            "numbers as 1234.5; if these are all class names, list them in --classes FILE."
        )
    if not classes and (twins := lookalikes(places)):
        raise UserError(
            f"{name}: the labels {twins[0]!r} ({places[twins[0]]}) and {twins[1]!r} ({places[twins[1]]}) differ "
            "only by case or spacing. Spell them alike; or, if they are two classes, list both in --classes FILE."
        )
    return None
