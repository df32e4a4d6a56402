"""A manifest's label cells as class names, class numbers or float targets. Cells with two readings are refused."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from dtrain.data.index.spelling import MISSING_VALUES, lookalikes
from dtrain.errors import UserError

# A plain number: `7`, `-0.5`, `1e-3`.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# A number as a spreadsheet may show it: `1,234.5`, `$12`, `(3)`, `45%`. The escapes are a minus, a euro and a pound.
_FORMATTED_NUMBER = re.compile(r"[-+\u2212'($\u20ac\u00a3\s]*\d[\d.,'\s]*[%)\u20ac$-]?")
_SEVERAL_NUMBERS = re.compile(r"[0-9]+([\s|;]+[0-9]+)+")  # `16 0`, `3|7`
_EXACT_FLOAT_LIMIT = 2**53  # from here on, two whole numbers can be the same float64


def read_labels(
    places: Mapping[str, str], classes: Sequence[str] | None, must_be_numbers: bool, name: str
) -> dict[str, float] | None:
    """Decide whether the labels are numbers or names.

    Args:
        places: Each distinct label cell, and where it first stands.
        classes: Names from `--classes`. If they include every cell, the cells are names whatever they look like.
        must_be_numbers: Whether the cells have to be numbers.
        name: The manifest's path, for messages.

    Returns:
        Each cell's number, or None if the cells are class names.
    """
    if classes and places.keys() <= set(classes):
        return None
    _refuse_missing_values(places, name)
    words = [cell for cell in places if not _NUMBER.fullmatch(cell)]
    if not words:
        return _as_numbers(places, name)

    several = [cell for cell in words if _SEVERAL_NUMBERS.fullmatch(cell)]
    odd = _odd_label(places, words, must_be_numbers)
    if odd is not None and several and not must_be_numbers:
        raise UserError(
            f"{name}, {places[several[0]]}: the labels look multi-label, as in {several[0][:80]!r}. If they are, "
            "give --task multi-label. If not, write numbers as 1234.5."
        )
    if odd is not None:
        raise UserError(
            f"{name}, {places[odd]}: the label {odd[:80]!r} is unlike the others, or is not a plain number. Write "
            "numbers as 1234.5; if these are all class names, list them in --classes FILE."
        )
    if not classes:
        _refuse_lookalikes(places, name)
    return None


def are_whole(numbers: Mapping[str, float]) -> bool:
    """Whether all of `read_labels`' numbers could be class numbers."""
    return all(number.is_integer() for number in numbers.values())


def label_array(cells: Collection[str], numbers: Mapping[str, float] | None) -> tuple[np.ndarray, list[str] | None]:
    """One split's `labels` and `classes`, as `Source` has them, from its cells and what `read_labels` returned."""
    if numbers is not None:
        dtype = np.int64 if are_whole(numbers) else np.float64
        return np.array([numbers[cell] for cell in cells], dtype), None
    classes = sorted(set(cells))
    class_numbers = {class_name: number for number, class_name in enumerate(classes)}
    return np.array([class_numbers[cell] for cell in cells], np.int64), classes


def _refuse_missing_values(places: Mapping[str, str], name: str) -> None:
    for cell, place in places.items():
        if cell.casefold() in MISSING_VALUES:
            raise UserError(
                f"{name}, {place}: the label {cell!r} marks a missing value. Fill it in, or remove the row."
            )


def _as_numbers(places: Mapping[str, str], name: str) -> dict[str, float]:
    numbers = {cell: float(cell) for cell in places}
    for cell, number in numbers.items():
        if abs(number) >= _EXACT_FLOAT_LIMIT:
            raise UserError(
                f"{name}, {places[cell]}: the label {cell[:40]} is too large. If it is a name, list it in --classes."
            )
    return numbers


def _odd_label(cells: Collection[str], words: list[str], must_be_numbers: bool) -> str | None:
    """The cell that best shows why `cells` are neither all numbers nor all names. None if they are all names.

    `words` are those of `cells` that are not plain numbers. There is at least one.
    """
    formatted_numbers = [cell for cell in words if _FORMATTED_NUMBER.fullmatch(cell)]
    are_names = len(words) == len(cells) and len(formatted_numbers) < len(words)
    if are_names and not must_be_numbers:
        return None
    if formatted_numbers:
        return min(formatted_numbers, key=len)
    if must_be_numbers or len(words) <= len(cells) / 2:
        return min(words, key=len)
    return next(cell for cell in cells if _NUMBER.fullmatch(cell))


def _refuse_lookalikes(places: Mapping[str, str], name: str) -> None:
    twins = lookalikes(places)
    if twins:
        first, second = twins
        raise UserError(
            f"{name}: the labels {first!r} ({places[first]}) and {second!r} ({places[second]}) differ "
            "only by case or spacing. Spell them alike; or, if they are two classes, list both in --classes FILE."
        )
