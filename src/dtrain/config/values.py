"""Declaring a setting, and checking the values that a flag, a TOML file or a Python keyword gives for it.

A setting is a field of a dataclass, declared once:

    batch_size: int = setting(256, "samples in a step, over all ranks", low=1)

That line makes the flag `--batch-size` with its help, the key in a TOML file and the keyword of `Config`.
`checked` converts a value from any of the three to the field's type, or with the field's own parser. The parsers
that declarations use are offered here too.

With `train(loss=focal)`, the run stores `loss = "python:focal"`. That placeholder names the object for people, and
tells a later command that the config alone cannot make it again.
"""

import dataclasses
import math
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Union, get_args, get_origin

from dtrain.config.conversion import (
    Size,
    byte_count,
    convert,
    height_width,
    keywords,
    locations,
    number_or_auto,
    seconds,
    size,
    switch_or_text,
)
from dtrain.errors import UserError, did_you_mean

__all__ = [
    "Size",
    "byte_count",
    "checked",
    "convert",
    "flag",
    "height_width",
    "is_optional",
    "keywords",
    "locations",
    "number_or_auto",
    "plain_type",
    "seconds",
    "setting",
    "size",
    "switch_or_text",
]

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


def schedule(value: Any) -> str:
    """A built-in schedule's name, or the user's function."""
    text = convert(str, value)
    if names_code(text):
        return text
    word = text.strip().lower().replace("_", "-")
    if word not in SCHEDULES:
        raise ValueError(f"{value!r} is not one of {', '.join(SCHEDULES)}, nor file.py:function")
    return word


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
