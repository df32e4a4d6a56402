"""Declaring a setting, and checking the values that a flag, a TOML file or a Python keyword gives for it.

A setting is a field of a dataclass, declared once:

    batch_size: int = setting(256, "samples in a step, over all ranks", low=1)

That line makes the flag `--batch-size` with its help, the key in a TOML file and the keyword of `Config`.
`checked` converts a value from any of the three to the field's type, or with the field's own parser, such as `size`.

A value is text if a flag gave it, and may be anything otherwise. Every parser takes both, and also its own result,
because a stored config is parsed again. It raises `ValueError` with words that can follow the flag's name.

With `train(loss=focal)`, the run stores `loss = "python:focal"`. That placeholder names the object for people, and
tells a later command that the config alone cannot make it again.
"""

import ast
import dataclasses
import math
import numbers
import os
import re
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, Union, get_args, get_origin

from dtrain.errors import UserError, did_you_mean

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

_PREFIX = "python:"

SCHEDULES = ("cosine", "step", "one-cycle", "linear", "constant")


def setting(
    default: Any,
    help: str,
    *,
    common: bool = False,
    may_change_on_resume: bool = False,
    low: float = -math.inf,
    high: float = math.inf,
    parse: Callable[[Any], Any] | None = None,
    metavar: str | None = None,
) -> Any:
    """Declare a setting. The result is a dataclass field whose metadata holds the other arguments.

    Args:
        default: The value if the user gives none. A dict stands for an empty one, new for each config.
        help: The flag's line of help.
        common: Whether the short `--help` lists the flag.
        may_change_on_resume: Whether a run may continue with another value. If not, the setting is part of the
            run's identity.
        low: The smallest number allowed. In a tuple it applies to each item.
        high: The largest number allowed, likewise.
        parse: A function that converts and checks the value, in place of conversion to the field's type.
        metavar: What stands for the value in the help, such as `SIZE`.
    """
    metadata = {
        "help": help,
        "common": common,
        "may_change_on_resume": may_change_on_resume,
        "range": (low, high),
        "parse": parse,
        "metavar": metavar,
    }
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    """The flag of the setting `name`: `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


def plain_type(field: dataclasses.Field[Any]) -> Any:
    """The field's type without its `| None`: `int` for `int | None`. Of several other types, it is the first."""
    if get_origin(field.type) in (Union, types.UnionType):
        return next(kind for kind in get_args(field.type) if kind is not types.NoneType)
    return field.type


def is_optional(field: dataclasses.Field[Any]) -> bool:
    """Whether the setting may be None."""
    return types.NoneType in get_args(field.type)


def checked(values: Mapping[str, Any], kind: type, origin: str = "") -> dict[str, Any]:
    """Convert and check settings that a user gave: `{"batch-size": "64"}` becomes `{"batch_size": 64}`.

    Args:
        values: The values, by their settings' names or flags, in any case.
        kind: The dataclass that declares the settings.
        origin: The file that the values came from, if any, for messages.

    Returns:
        Keywords for `kind`. Settings that were not given are left out.

    Raises:
        UserError: If a setting is unknown or given twice, or its value is not allowed.
    """
    fields = {field.name: field for field in dataclasses.fields(kind)}
    prefix = f"{origin}: " if origin else ""
    result = {}
    for key, value in values.items():
        name = key.strip().lower().lstrip("-").replace("-", "_")
        if name not in fields:
            is_toml_section = isinstance(value, dict)
            hint = "" if is_toml_section else did_you_mean(name, fields)
            hint = hint or " The keys are the flags' names, in no [section]."
            raise UserError(f"{prefix}unknown setting {key[:100]!r}.{hint}")
        if name in result:
            raise UserError(f"{prefix}{name} is set twice. Remove one.")
        try:
            result[name] = _checked_value(fields[name], value)
        except (ValueError, OverflowError) as error:
            shown_name = key if origin else flag(name)
            raise UserError(f"{prefix}{shown_name}: {error}.") from None
    return result


def _checked_value(field: dataclasses.Field[Any], value: Any) -> Any:
    if is_optional(field) and _means_unset(field, value):
        return None
    if field.default == () and _means_unset(field, value):
        return ()

    parse = field.metadata["parse"]
    value = parse(value) if parse else convert(plain_type(field), value)

    low, high = field.metadata["range"]
    items = value if isinstance(value, tuple) else (value,)
    for item in items:
        if isinstance(item, int | float) and not low <= item <= high:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"must be {bounds}, not {item}")
    return value


def _means_unset(field: dataclasses.Field[Any], value: Any) -> bool:
    """Flags and TOML have no None, so the word `none` stands for it, unless it is one of the setting's choices."""
    if value is None:
        return True
    if "none" in get_args(plain_type(field)):
        return False
    # A flag that takes several values gives a list.
    return isinstance(value, str | list) and value in ("none", ["none"])


def name_of(part: Any) -> str:
    """A function's or a class's name, or the name of an object's class."""
    return getattr(part, "__name__", type(part).__name__)


def placeholder(name: str) -> str:
    return _PREFIX + name


def is_placeholder(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_PREFIX)


def refuse_placeholders(config: Any, settings: Iterable[str], cure: str = "Give {flag} file.py:function.") -> None:
    """Stop if one of `settings` stands for an object, which the caller does not have."""
    for name in settings:
        if is_placeholder(getattr(config, name)):
            raise UserError(f"This run's {name} was passed in from Python. {cure.format(flag=flag(name))}")


def names_code(text: str) -> bool:
    """Whether `text` is `file.py:function`, or stands for an object that was passed in from Python."""
    return text.endswith(".py") or ".py:" in text or is_placeholder(text)


# The parsers.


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
    number = _to_float(value)
    if kind is not int:
        return number
    if not number.is_integer() or abs(number) >= _EXACT_INTEGERS_BELOW:
        raise ValueError(f"takes a whole number, not {value!r}")
    return int(number)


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


def _to_float(value: Any) -> float:
    """The number that `value` is or spells. True, False, infinity and NaN do not count as numbers."""
    with suppress(ValueError):
        if isinstance(value, str | numbers.Real) and not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    raise ValueError(f"takes a number, not {value!r}")


def size(value: Any) -> Size:
    """An image size. `"224"` and `"224x224"` give 224, and `"224x160"` gives (224, 160), the height first."""
    if isinstance(value, str):
        parts = _TIMES_SIGN.split(value)
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        parts = [value]

    with suppress(ValueError):
        sides = [convert(int, part) for part in parts]
        if len(sides) in (1, 2) and all(1 <= side <= MAX_SIDE for side in sides):
            height, width = sides[0], sides[-1]
            return height if height == width else (height, width)
    raise ValueError(f"takes N or HxW, with sides from 1 to {MAX_SIDE}, not {value!r}")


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


def count_or_auto(value: Any) -> int | str:
    """A whole number, or the word `auto`."""
    number = number_or_auto(value)
    return number if number == "auto" else convert(int, value)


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
    if text in ("true", "false"):
        return text == "true"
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


def schedule(value: Any) -> str:
    """A built-in schedule's name, or the user's function."""
    text = convert(str, value)
    if names_code(text):
        return text
    if word(text) not in SCHEDULES:
        raise ValueError(f"{value!r} is not one of {', '.join(SCHEDULES)}, nor file.py:function")
    return word(text)


def metrics(value: Any) -> tuple[str, ...]:
    """Parse `--metric`. Built-in names may also be joined by commas."""
    if callable(value) or (isinstance(value, list | tuple) and any(map(callable, value))):
        raise ValueError("takes names. Pass a function or an object as dtrain.train(config, metric=...)")
    found: list[str] = []
    for text in convert(tuple[str, ...], value):
        found += [text] if names_code(text) else text.replace(",", " ").split()
    return tuple(found)


def word(value: Any) -> str:
    """A task's name. Only the package `tasks` knows which there are."""
    return convert(str, value).strip().lower().replace("_", "-")


def score_key(value: Any) -> str:
    """The name of a score, with underscores."""
    return convert(str, value).strip().lower().replace("-", "_")
