"""Declaring a setting, and turning what a flag, a TOML file or a keyword gives into its value."""

import ast
import dataclasses
import math
import numbers
import os
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, Literal, Union, get_args, get_origin

from dtrain.errors import UserError, did_you_mean

Size = int | tuple[int, int]
MAX_SIDE = 16384
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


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
    """A dataclass field. `common` ones are in `--help`; `free` ones may change when a run continues."""
    metadata = {"help": help, "common": common, "may_change_on_resume": may_change_on_resume, "range": (low, high)}
    metadata |= {"parse": parse, "metavar": metavar}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def plain_type(field: dataclasses.Field[Any]) -> Any:
    """The field's type without its `| None`."""
    if get_origin(field.type) in (Union, types.UnionType):
        return next(kind for kind in get_args(field.type) if kind is not type(None))
    return field.type


def checked(values: Mapping[str, Any], kind: type, origin: str = "") -> dict[str, Any]:
    """`values` as the dataclass `kind` holds them. `origin` names the file that they came from."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    prefix = f"{origin}: " if origin else ""
    result = {}
    for key, value in values.items():
        name = key.strip().lower().lstrip("-").replace("-", "_")
        if name not in fields:
            hint = "" if isinstance(value, dict) else did_you_mean(name, fields)
            hint = hint or " The keys are the flags' names, in no [section]."
            raise UserError(f"{prefix}unknown setting {key[:100]!r}.{hint}")
        if name in result:
            raise UserError(f"{prefix}{name} is set twice. Remove one.")
        try:
            result[name] = _value(fields[name], value)
        except (ValueError, OverflowError) as error:
            raise UserError(f"{prefix}{key if origin else flag(name)}: {error}.") from None
    return result


def _value(field: dataclasses.Field[Any], value: Any) -> Any:
    kind = plain_type(field)
    unset = value is None or (value in ("none", ["none"]) if isinstance(value, str | list) else False)
    if unset and type(None) in get_args(field.type) and not (value and "none" in get_args(kind)):
        return None
    parse = field.metadata["parse"]
    value = parse(value) if parse else convert(kind, value)
    low, high = field.metadata["range"]
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, int | float) and not low <= number <= high:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"must be {bounds}, not {number}")
    return value


def convert(kind: Any, value: Any) -> Any:
    if get_origin(kind) is Literal:
        word = str(value).strip().lower().replace("_", "-")
        if word not in get_args(kind):
            raise ValueError(f"{value!r} is not one of {', '.join(get_args(kind))}")
        return word
    if get_origin(kind) is tuple:
        item, second = get_args(kind)
        value = value.tolist() if hasattr(value, "tolist") else value
        items = list(value) if isinstance(value, list | tuple) else [value]
        if item is not str and all(isinstance(part, str) for part in items):
            items = " ".join(items).replace(",", " ").strip("[]() ").split()
        if second is not ... and len(items) != 2:
            raise ValueError(f"takes two values, not {len(items)}")
        return tuple(convert(item, part) for part in items)
    if kind is bool:
        if str(value).strip().lower() not in _BOOLEANS:
            raise ValueError(f"takes true or false, not {value!r}")
        return _BOOLEANS[str(value).strip().lower()]
    if kind is str:
        if not isinstance(value, str | os.PathLike) or "\0" in str(value) or not str(value):
            raise ValueError(f"takes text, not {value!r}")
        return os.fspath(value)
    return _number(kind, value)


def _number(kind: type, value: Any) -> Any:
    try:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise ValueError
        number = float(value)
        if not math.isfinite(number) or (kind is int and not (number.is_integer() and abs(number) < 2**53)):
            raise ValueError
    except ValueError:
        raise ValueError(f"takes {'a whole' if kind is int else 'a'} number, not {value!r}") from None
    return kind(number)


def size(value: Any) -> Size:
    """`224` or `HxW`."""
    parts = re.split(r"[xX\u00d7]", value) if isinstance(value, str) else value
    try:
        sides = [_number(int, part) for part in (parts if isinstance(parts, list | tuple) else [parts])]
    except ValueError:
        sides = []
    if len(sides) not in (1, 2) or not all(1 <= side <= MAX_SIDE for side in sides):
        raise ValueError(f"takes N or HxW, with sides from 1 to {MAX_SIDE}, not {value!r}")
    return sides[0] if sides[0] == sides[-1] else (sides[0], sides[1])


def height_width(value: Size | None) -> tuple[int, int]:
    assert value is not None, "the config has not been resolved"
    return (value, value) if isinstance(value, int) else value


def locations(value: Any) -> str:
    """One location, or several joined as webdataset joins them."""
    return convert(str, "::".join(convert(tuple[str, ...], value)))


def switch_or_text(value: Any) -> bool | str:
    return _BOOLEANS[str(value).lower()] if str(value).lower() in _BOOLEANS else convert(str, value)


def byte_count(value: Any) -> int:
    """`500MB`, `1.5G`, `2GiB` or a plain number of bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b?", str(value).strip().lower())
    if not match:
        raise ValueError(f"takes a size such as 500MB or 20GB, not {value!r}")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def seconds(value: Any) -> float:
    """`90s`, `15m`, `1h30m`, `2d`, `HH:MM:SS` or a plain number of seconds."""
    text = str(value).strip().lower()
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if re.fullmatch(r"(\d+(\.\d+)?[dhms] *)+", text):
        units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
        return _number(float, sum(float(n) * units[unit] for n, unit in re.findall(r"([\d.]+)(\w)", text)))
    try:
        return _number(float, value)
    except ValueError:
        raise ValueError(f"takes a time such as 90s, 15m or 1h30m, not {value!r}") from None


def keywords(value: Any) -> dict[str, Any]:
    """A table, or `KEY=VALUE` words whose values are read as Python literals where they are such."""
    if not isinstance(value, Mapping):
        pairs = [word.partition("=") for word in convert(tuple[str, ...], value)]
        if not all(key and equals for key, equals, _ in pairs):
            raise ValueError(f"takes KEY=VALUE, not {value!r}")
        value = {key: _literal(text) for key, _, text in pairs}
    return {str(key): _storable(item) for key, item in value.items()}


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _storable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if not isinstance(value, str | int | float):
        raise ValueError(f"takes numbers, text, true, false and lists of those, not {value!r}")
    return value
