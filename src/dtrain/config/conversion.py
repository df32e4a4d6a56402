"""Parsing a setting's value: by the type that it declares, or in a notation of its own such as `224x160`.

A value is text if a flag gave it, and may be anything if a TOML file or a Python keyword did. Every function here
takes both. It raises `ValueError` with words that can follow the flag's name: "takes a number, not 'x'".

A setting names one as `setting(..., parse=...)`. Each also accepts its own result, because a stored config is
parsed again when it is read. Each raises `ValueError` with words that can follow the flag's name.
"""

import ast
import math
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXACT_INTEGERS_BELOW = 2**53  # numbers are read as floats, which round larger integers

Size = int | tuple[int, int]  # the side of a square, or (height, width)
MAX_SIDE = 16384

# The sign in `224x160`, which may also be a capital or the multiplication sign.
_TIMES_SIGN = re.compile(r"[xX\u00d7]")

# `500mb`, `1.5g`, `2 gib` or `4096`.
_BYTE_COUNT = re.compile(r"(?P<number>\d+(?:\.\d+)?) *(?P<prefix>[kmgt]?)(?P<binary>i?)b?")
_POWER_OF_PREFIX = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}

# `01:30:00`.
_CLOCK_TIME = re.compile(r"(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d)")
# `90s` or `1.5h`, and a series of such terms: `1h30m` or `2d 12h`.
_DURATION_TERM = re.compile(r"(\d+(?:\.\d+)?)([dhms])")
_DURATION = re.compile(rf"(?:{_DURATION_TERM.pattern} *)+")
_SECONDS_IN_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}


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


def size(value: Any) -> Size:
    """An image size. `"224"` and `"224x224"` give 224, and `"224x160"` gives (224, 160), the height first."""
    if isinstance(value, str):
        parts = _TIMES_SIGN.split(value)
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        parts = [value]

    problem = f"takes N or HxW, with sides from 1 to {MAX_SIDE}, not {value!r}"
    try:
        sides = [convert(int, part) for part in parts]
    except ValueError:
        raise ValueError(problem) from None
    if len(sides) not in (1, 2) or not all(1 <= side <= MAX_SIDE for side in sides):
        raise ValueError(problem)

    height, width = sides[0], sides[-1]
    if height == width:
        return height
    return height, width


def height_width(value: Size | None) -> tuple[int, int]:
    """A size as (height, width), whether or not it is a square."""
    assert value is not None, "the config has not been resolved"
    if isinstance(value, int):
        return value, value
    return value


def locations(value: Any) -> str:
    """One path or URL, or a list of them joined as webdataset joins them: `["a.tar", "b.tar"]` is `a.tar::b.tar`."""
    parts = convert(tuple[str, ...], value)
    return convert(str, "::".join(parts))  # which refuses the empty text that an empty list gives


def switch_or_text(value: Any) -> bool | str:
    """True or False for a word such as `true` or `off`, and otherwise the text, as in `--pretrained weights.pt`."""
    word = str(value).lower()
    if word in BOOLEANS:
        return BOOLEANS[word]
    return convert(str, value)


def number_or_auto(value: Any) -> float | str:
    """A number, or the word `auto`."""
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return convert(float, value)
    except ValueError:
        raise ValueError(f"takes a number or auto, not {value!r}") from None


def byte_count(value: Any) -> int:
    """A number of bytes, from `500MB`, `1.5G`, `2GiB` or a plain number. `KB` is 1000 bytes, and `KiB` is 1024."""
    match = _BYTE_COUNT.fullmatch(str(value).strip().lower())
    if not match:
        raise ValueError(f"takes a size such as 500MB or 20GB, not {value!r}")
    base = 1024 if match["binary"] else 1000
    return round(float(match["number"]) * base ** _POWER_OF_PREFIX[match["prefix"]])


def seconds(value: Any) -> float:
    """A number of seconds, from `90s`, `15m`, `1h30m`, `2d`, `HH:MM:SS` or a plain number."""
    text = str(value).strip().lower()
    clock = _CLOCK_TIME.fullmatch(text)
    if clock:
        text = f"{clock['hours']}h{clock['minutes']}m{clock['seconds']}s"
    if _DURATION.fullmatch(text):
        total = sum(float(number) * _SECONDS_IN_UNIT[unit] for number, unit in _DURATION_TERM.findall(text))
        return convert(float, total)  # which refuses a total that overflowed
    try:
        return convert(float, value)
    except ValueError:
        raise ValueError(f"takes a time such as 90s, 15m or 1h30m, not {value!r}") from None


def keywords(value: Any) -> dict[str, Any]:
    """Keyword arguments, from a mapping or from `KEY=VALUE` words.

    For example, `["width=32", "act=relu", "bias=false"]` gives `{"width": 32, "act": "relu", "bias": False}`.
    """
    if not isinstance(value, Mapping):
        value = _split_keywords(value)
    return {str(key): _storable(item) for key, item in value.items()}


def _split_keywords(words: Any) -> dict[str, Any]:
    table = {}
    for word in convert(tuple[str, ...], words):
        key, equals_sign, text = word.partition("=")
        if not key or not equals_sign:
            raise ValueError(f"takes KEY=VALUE, not {words!r}")
        table[key] = _literal_or_text(text)
    return table


def _literal_or_text(text: str) -> Any:
    """The value of a Python literal, or of TOML's `true` or `false`. Any other text stays text."""
    if text == "true":
        return True
    if text == "false":
        return False
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _storable(value: Any) -> Any:
    """`value` as it would be read back from a run's `config.toml`, where a tuple becomes a list."""
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if not isinstance(value, str | int | float):
        raise ValueError(f"takes numbers, text, true, false and lists of those, not {value!r}")
    return value
