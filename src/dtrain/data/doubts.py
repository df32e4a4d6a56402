"""Refusing data that has two readings, unless a stored run has already trained on one of them.

Which run a command means is known only once its data is open. So a reader states its doubt and goes on with one
reading, and whoever opens the data for a run holds the refusal back until it knows that the run is a new one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from dtrain.errors import UserError

_held: ContextVar[list[str] | None] = ContextVar("doubts", default=None)


def doubt(message: str) -> None:
    """Raise a `UserError`, except within `holding_back`. `message` names both readings and the flag that settles it."""
    held = _held.get()
    if held is None:
        raise UserError(message)
    held.append(message)


@contextmanager
def holding_back() -> Iterator[list[str]]:
    """Gather the messages of `doubt` in a list."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
