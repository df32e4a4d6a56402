"""The exceptions that end a run with a message instead of a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the cure."""


class BadImage(UserError):
    """One unreadable image: the only error that `--max-bad-samples` forgives."""


class PeerFailed(RuntimeError):
    """Another rank failed first and has already said why."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the closest choice, or '' when none is close."""
    close = difflib.get_close_matches(word[:100], list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def abbreviate(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names`, for a message."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(name[:200] for name in shown[:most]) + rest


def format_bytes(size: float) -> str:
    """A number of bytes as people write it, and as `--cache-size` reads it."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if size >= scale:
            return f"{-(-size * 10 // scale) / 10:g}{unit}"  # rounded up: "needs X" must be enough
    return f"{size:.0f}B"


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise UserError(f"{purpose} needs the {package} package: pip install {package}") from error
