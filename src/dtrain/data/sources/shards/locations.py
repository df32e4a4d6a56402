"""Shards' names: paths, URLs and `pipe:` commands, and the patterns that stand for many."""

import math
import os
import posixpath
import re

from braceexpand import braceexpand

from dtrain.errors import UserError

MAX_SHARDS = 1_000_000
MAX_NAMES_LENGTH = 300_000_000  # of all names together
TAR = r"\.(tar|tgz|tar\.(gz|xz|bz2))"
_FILE_IN_COMMAND = re.compile(rf"[\w.+-]+({TAR}|\.json)\b(?!.*({TAR}|\.json)\b)", re.IGNORECASE)


def is_remote(location: str) -> bool:
    return bool(re.match(r"pipe:|[a-z0-9]+://", location))


def name_of(location: str) -> str:
    if location.startswith("pipe:"):
        return found[0] if (found := _FILE_IN_COMMAND.search(location)) else ""
    return posixpath.basename((location.partition("?")[0] if location.startswith("http") else location).rstrip("/"))


def is_tar(location: str) -> bool:
    name = name_of(location)
    return bool(re.search(TAR + "$", name, re.IGNORECASE)) and not name.startswith(".")


def is_compressed(location: str) -> bool:
    return is_tar(location) and not name_of(location).lower().endswith(".tar")


def inside(folder: str, name: str) -> str:
    """A URL's query, which may sign the whole folder, stays at the end."""
    path, mark, query = folder.partition("?") if folder.startswith("http") else (folder, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def parent(location: str) -> str:
    path, mark, query = location.partition("?") if location.startswith("http") else (location, "", "")
    return (posixpath.dirname(path) or ".") + mark + query


def beside(index: str, name: str) -> str:
    """Where the shard `name` of an index is. An index is data: it cannot make dtrain run a command."""
    if (
        name.startswith("pipe:")
        or "\0" in name
        or (index.startswith("pipe:") and not re.fullmatch(r"\w[\w./+-]*", name))
    ):
        raise UserError(f"{index} lists {name[:200]!r}, which is no file name. A pipe: command belongs in --data.")
    if index.startswith("pipe:"):
        return _FILE_IN_COMMAND.sub(name, index)
    return name if is_remote(name) or (os.path.isabs(name) and not is_remote(index)) else inside(parent(index), name)


def parts_of(text: str) -> list[str]:
    """A list is joined by `::`, or by commas between whole file names."""
    if text.startswith("pipe:") or os.path.exists(text):
        return re.split(r"::(?=pipe:)", text)
    return re.split(r"::(?![^\[]*\])|(?:(?<=\.tar)|(?<=\.tgz)|(?<=\.tar\.gz)),(?![^{]*\})", text)


def check_amount(shards: int, names_length: int) -> None:
    if shards > MAX_SHARDS:
        raise ValueError(f"it names more than {MAX_SHARDS:,} shards, the limit")
    if names_length > MAX_NAMES_LENGTH:
        raise ValueError(f"its shards' names are over the limit of {MAX_NAMES_LENGTH:,} characters")


def expand_braces(text: str) -> list[str]:
    if os.path.exists(text) or "{" not in text:
        return [text]
    ranges = re.findall(r"\{-?(\d+)\.\.-?(\d+)", text)
    try:
        spans = [
            abs(int(a) - int(b)) + 1 if "{-" not in text and "..-" not in text else int(a) + int(b) + 1
            for a, b in ranges
        ]
        others = math.prod(
            max(group.count(",") + 1, 52 * bool(re.match(r"[A-Za-z]\.\.", group))) for group in text.split("{")[1:]
        )
        count = math.prod(spans) * others
        check_amount(count, count * len(text))
        if text.count("{") > 32:
            raise ValueError("it has more than 32 braces, the limit")
        return list(braceexpand(text, escape=False))
    except ValueError as error:
        raise UserError(
            f"The pattern {text[:300]} is not valid: {error}. Write it as train-{{000..099}}.tar."
        ) from None
