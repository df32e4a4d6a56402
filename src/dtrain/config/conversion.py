"""Converting a value to the type that its setting declares.

A value is text if a flag gave it, and may be anything if a TOML file or a Python keyword did. Every function here
takes both. It raises `ValueError` with words that can follow the flag's name: "takes a number, not 'x'".
"""

import math
import numbers
import os
from typing import Any, Literal, get_args, get_origin

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXACT_INTEGERS_BELOW = 2**53  # numbers are read as floats, which round larger integers


def convert(kind: Any, value: Any) -> Any:
    """Convert `value` to `kind`: `bool`, `int`, `float`, `str`, a `Literal` of words, or a tuple of one of those.

    For example, `convert(int, "1e3")` is 1000, and `convert(tuple[float, float], "0.9,0.99")` is `(0.9, 0.99)`.
    """
    if get_origin(kind) is Literal:
        return _to_choice(get_args(kind), value)
    if get_origin(kind) is tuple:
        return _to_tuple(kind, value)
    if kind is bool:
        return _to_bool(value)
    if kind is str:
        return _to_text(value)
    if kind is int:
        return _to_int(value)
    return _to_float(value)


def _to_choice(choices: tuple[str, ...], value: Any) -> str:
    word = str(value).strip().lower().replace("_", "-")
    if word not in choices:
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
    return word


def _to_tuple(kind: Any, value: Any) -> tuple[Any, ...]:
    """`kind` is `tuple[X, ...]` for any number of items, or `tuple[X, X]` for a pair."""
    item_kind, second = get_args(kind)
    if hasattr(value, "tolist"):  # a NumPy array or a tensor
        value = value.tolist()
    items = list(value) if isinstance(value, list | tuple) else [value]

    # Numbers may be typed as `1 2`, `1,2` or `[1, 2]`. Text is never split, because a comma may be part of it.
    if item_kind is not str and all(isinstance(item, str) for item in items):
        items = " ".join(items).replace(",", " ").strip("[]() ").split()

    is_pair = second is not Ellipsis
    if is_pair and len(items) != 2:
        raise ValueError(f"takes two values, not {len(items)}")
    return tuple(convert(item_kind, item) for item in items)


def _to_bool(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in BOOLEANS:
        raise ValueError(f"takes true or false, not {value!r}")
    return BOOLEANS[word]


def _to_text(value: Any) -> str:
    """Text or a path. It may not be empty, nor hold a NUL, which no file name or command can."""
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError(f"takes text, not {value!r}")
    return os.fspath(value)


def _to_int(value: Any) -> int:
    number = _finite_number(value)
    if number is None or not number.is_integer() or abs(number) >= _EXACT_INTEGERS_BELOW:
        raise ValueError(f"takes a whole number, not {value!r}")
    return int(number)


def _to_float(value: Any) -> float:
    number = _finite_number(value)
    if number is None:
        raise ValueError(f"takes a number, not {value!r}")
    return number


def _finite_number(value: Any) -> float | None:
    """The number that `value` is or spells, or None. True, False, infinity and NaN do not count as numbers."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = float(value)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
