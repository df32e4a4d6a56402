"""Texts that stand for many shards: lists (`a.tar::b.tar`), braces (`s-{000..099}.tar`) and wildcards (`*.tar`)."""

import glob
import itertools
import math
import os
import re

from braceexpand import braceexpand

from dtrain.config.redaction import MASK, PIPE_PREFIX, is_command, redact
from dtrain.data.store import locations, transfer
from dtrain.errors import UserError

# The `::` between two commands. Any other `::` belongs to a command.
_COMMAND_SEPARATOR = re.compile(f"::(?={PIPE_PREFIX})")
# What parts `a.tar::b.tar` and `a.tar,b.tar`.
_LIST_SEPARATOR = re.compile(
    r"""
    ::(?![^\[]*\])                                       # but not within an IPv6 address's brackets
    | (?:(?<=\.tar)|(?<=\.tgz)|(?<=\.tar\.gz)|(?<=\.parquet)),(?![^{]*\})
      # a comma after a whole file name, but not within braces
    """,
    re.VERBOSE,
)
# A range of numbers: `{000..099`.
_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


def parts_of(text: str) -> list[str]:
    """The items of a list that is joined by `::`, or by commas between whole file names."""
    if is_command(text) or os.path.exists(text):
        return _COMMAND_SEPARATOR.split(text)
    return _LIST_SEPARATOR.split(text)


def shown(text: str) -> str:
    """`text` for messages. It refuses one that comes from a stored run, which has masked its credentials."""
    if MASK in text and redact(text) == text:
        raise UserError(f"{text} was stored without its credentials. Give --data again.")
    return redact(text)[:300]


def absolute(text: str) -> str:
    """The list `text` with each of its paths made absolute."""
    parts = [
        part if locations.is_remote(part) else os.path.abspath(os.path.expanduser(part)) for part in parts_of(text)
    ]
    return "::".join(parts)


def expand(pattern: str, timeout: float = 0) -> list[str]:
    """The locations that one item of a list stands for: braces are expanded first, then wildcards.

    `timeout` is the seconds to wait for a silent server, or 0 to wait for ever.
    """
    names = []
    for name in expand_braces(pattern):
        if _has_wildcard(name):
            matches = transfer.matching(name, timeout)
            if not matches:
                raise UserError(f"No file matches {name}. Check the pattern.")
            names += matches
        else:
            names.append(name)
    if is_command(pattern):
        return names
    # Only what was typed as a command is one: not a file's name, nor what braces spell.
    return [f"./{name}" if is_command(name) else name for name in names]


def _has_wildcard(name: str) -> bool:
    if is_command(name):  # its wildcards are the shell's
        return False
    if locations.is_remote(name):
        return "*" in name.partition("?")[0]
    return glob.has_magic(name) and not os.path.exists(name)


def expand_braces(text: str) -> list[str]:
    """`s-{0..1}.tar` as `s-0.tar` and `s-1.tar`. A file whose name really has braces is left alone."""
    if os.path.exists(text) or "{" not in text:
        return [text]
    try:
        # The library holds each range in memory, so a huge one is refused before it is expanded.
        count = math.prod(abs(int(first) - int(last)) + 1 for first, last in _NUMBER_RANGE.findall(text))
        locations.check_amount(count, count * len(text))
        names = list(itertools.islice(braceexpand(text, escape=False), locations.MAX_SHARDS + 1))
        locations.check_amount(len(names), 0)
        return names
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"The pattern {text[:300]} is not valid: {error}. Write it as train-{{000..099}}.tar."
        ) from None
