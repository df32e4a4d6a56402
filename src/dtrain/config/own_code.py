"""Parsing the settings that take either built-in names or the user's own code."""

from typing import Any

from dtrain.config.python_objects import is_placeholder
from dtrain.config.values import convert

SCHEDULES = ("cosine", "step", "one-cycle", "linear", "constant")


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
