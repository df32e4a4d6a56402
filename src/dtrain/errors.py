"""The exceptions that end a run with a message instead of a traceback, and phrases for such messages."""

import difflib
import importlib
import math
from collections.abc import Iterable
from types import ModuleType

_BYTE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3))
_A_SLIP, _STILL_CLOSE = 0.8, 0.7  # the share of their letters that two words have in common
_SHORTEST_BEGINNING = 3


class UserError(ValueError):
    """Something that the user can put right. The message names the file or flag at fault, and the cure."""


class BadImage(UserError):
    """One unreadable image: the only error that `--max-bad-samples` forgives."""


class NoSuchField(UserError):
    """The data lacks a column or a field, such as one that a flag names."""


class StoppedWaiting(UserError):
    """A stop signal ended a long wait for a busy server, so the step could not be finished and saved."""


class StorageOutage(UserError):
    """The data's server or file system is failing. The same command may well work later, so a job is requeued."""


class PeerFailed(RuntimeError):
    """Another rank failed first and has already said why. The message is that rank's."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, such as " Did you mean --epochs?", or "" if no choice is close to `word`.

    A choice is close if it is spelled nearly alike, or if one of the two is the other's beginning.
    """
    word = word[:100].lstrip("-").lower()  # a huge word would take long, and hyphens make all flags look alike
    by_name = {choice.lstrip("-").lower(): choice for choice in choices}
    beginning_alike = [
        name
        for name in by_name
        if min(len(name), len(word)) >= _SHORTEST_BEGINNING and (name.startswith(word) or word.startswith(name))
    ]
    closest = (
        difflib.get_close_matches(word, by_name, n=1, cutoff=_A_SLIP)
        or difflib.get_close_matches(word, beginning_alike, n=1, cutoff=0)
        or difflib.get_close_matches(word, by_name, n=1, cutoff=_STILL_CLOSE)
    )
    if not closest:
        return ""
    return f" Did you mean {by_name[closest[0]]}?"


def abbreviate(names: Iterable[object], most: int = 5) -> str:
    """The first `most` of `names`, for a message: `abbreviate("abcd", most=2)` is "a, b and 2 more"."""
    texts = [str(name) for name in names]
    listed = ", ".join(text[:200] for text in texts[:most])
    if len(texts) > most:
        return f"{listed} and {len(texts) - most} more"
    return listed


def format_bytes(size: float) -> str:
    """A number of bytes as `--cache-size` reads it: 1,510,000 is "1.6MB".

    It is rounded up, so that a user who is told "this needs 1.6MB" and gives that much has enough.
    """
    for unit, scale in _BYTE_UNITS:
        if size >= scale:
            tenths = math.ceil(size * 10 / scale)
            return f"{tenths / 10:g}{unit}"
    return f"{size:.0f}B"


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise a `UserError` that says how to install it.

    Args:
        module: The module's name, such as "peft" or "pyarrow.parquet".
        purpose: What needs it. This begins the message: "PURPOSE needs the peft package".
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise UserError(f"{purpose} needs the {package} package: pip install {package}") from error
