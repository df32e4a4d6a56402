"""A shard's location: a path, a URL, or a `pipe:` command that prints the file."""

import os
import posixpath
import re

from dtrain.config.redaction import is_command, redact
from dtrain.errors import UserError

# The limits on what a pattern or an index may name.
MAX_SHARDS = 1_000_000
MAX_NAMES_LENGTH = 300_000_000  # of all names together

# A shard's extension, to build other patterns from: `.tar`, `.tgz`, `.tar.xz`.
TAR = r"\.(tar|tgz|tar\.(gz|xz|bz2))"
_ENDS_IN_TAR = re.compile(TAR + "$", re.IGNORECASE)
# The start of a URL: `https://`, `s3://`.
_SCHEME = re.compile(r"[a-z0-9]+://")
# `hf://datasets/timm/imagenet-1k-wds@main/train/0000.tar`, in which `datasets/`, `@main` and the path are optional.
HUB_LOCATION = re.compile(
    r"(?P<root>hf://(?P<datasets>(datasets/)?+)(?P<repository>[^/]+/[^/@]+)(@(?P<revision>[^/]+))?)(?P<path>(/.*)?)"
)
# The last shard or index that a command names: the `train-000.tar` of `pipe:curl -s https://host/train-000.tar`.
_FILE_IN_COMMAND = re.compile(rf"[\w.+-]+({TAR}|\.json)\b(?!.*({TAR}|\.json)\b)", re.IGNORECASE)
# A name in which the shell sees nothing special: `train/shard-000.tar`, but not `a;rm b` or `-o`.
_SHELL_SAFE_NAME = re.compile(r"\w[\w./+-]*")


def is_remote(location: str) -> bool:
    """Whether `location` is a URL or a command, and not a path."""
    return is_command(location) or bool(_SCHEME.match(location))


def is_hub_folder(location: str) -> bool:
    """Whether `location` may be a dataset's repository on the hub, or a folder in one."""
    parts = HUB_LOCATION.fullmatch(location)
    names_files = re.search(r"\.(tar|tgz|gz|xz|bz2|json|txt|parquet)$|::|[*{]", location)
    return bool(parts and parts["datasets"]) and not names_files


def split_query(location: str) -> tuple[str, str]:
    """An HTTP URL without its query, and the query with its `?`. In any other location a `?` is part of the name."""
    if not location.startswith("http"):
        return location, ""
    path, mark, query = location.partition("?")
    return path, mark + query


def name_of(location: str) -> str:
    """The file's own name, such as "train-000.tar". It is "" for a command that names no shard or index."""
    if is_command(location):
        found = _FILE_IN_COMMAND.search(location)
        return found[0] if found else ""
    path, _ = split_query(location)
    return posixpath.basename(path.rstrip("/"))


def shown(location: str) -> str:
    """What messages call `location`. It has no credentials."""
    if is_command(location) and name_of(location):
        return f"{name_of(location)} from {redact(location)}"
    return redact(location)


def is_tar(location: str) -> bool:
    """Whether `location` is named like a shard, compressed or not. Hidden files, such as macOS's `._a.tar`, are not."""
    name = name_of(location)
    return bool(_ENDS_IN_TAR.search(name)) and not name.startswith(".")


def is_compressed(location: str) -> bool:
    """Whether `location` is named like a compressed shard."""
    return is_tar(location) and not name_of(location).lower().endswith(".tar")


def inside(folder: str, name: str) -> str:
    """The location of `name` in `folder`. A URL's query, which may sign the whole folder, stays at the end."""
    path, query = split_query(folder)
    return f"{path.rstrip('/')}/{name}{query}"


def parent(location: str) -> str:
    """The folder that `location` is in, with the same query."""
    path, query = split_query(location)
    return (posixpath.dirname(path) or ".") + query


def beside(index: str, name: str) -> str:
    """The location of the file that the index at `index` lists as `name`.

    An index is data, so it must not be able to make dtrain run a command of its own, or alter the user's.
    """
    alters_command = is_command(index) and not _SHELL_SAFE_NAME.fullmatch(name)
    if is_command(name) or "\0" in name or alters_command:
        raise UserError(
            f"{shown(index)} lists {redact(name)[:200]!r}, which is no file name. A command belongs in --data."
        )
    if is_command(index):
        return _FILE_IN_COMMAND.sub(name, index)
    if is_remote(name):
        return name
    if os.path.isabs(name) and not is_remote(index):
        return name
    return inside(parent(index), name)


def check_amount(shards: int, names_length: int) -> None:
    """Raise a `ValueError` if so many shards, or names of this total length, are over the limits."""
    if shards > MAX_SHARDS:
        raise ValueError(f"it names more than {MAX_SHARDS:,} shards, the limit")
    if names_length > MAX_NAMES_LENGTH:
        raise ValueError(f"its shards' names are over the limit of {MAX_NAMES_LENGTH:,} characters")
