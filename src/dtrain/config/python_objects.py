"""How a config stands for an object that was passed to `dtrain.train`.

With `train(loss=focal)`, the run stores `loss = "python:focal"`. That placeholder names the object for people, and
tells a later command that the config alone cannot make it again.
"""

from collections.abc import Iterable
from typing import Any

from dtrain.config.values import flag
from dtrain.errors import UserError

_PREFIX = "python:"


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
