"""Keeping remote shards' sizes and versions in the node's cache, so that a start need not ask about each shard again.

What was kept is used in two cases. On the hub, one request tells that the repository is still at the same commit.
Elsewhere it is provisional: before a node reads a shard or its cached copy, it asks the server about that shard.
"""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from dtrain.data.index.shards.index import Shard
from dtrain.runtime.files import atomic, cache_folder, locked, using_cache
from dtrain.runtime.seeding import digest

_FORMAT = 1


class Kept(NamedTuple):
    """Shards with their sizes and versions, and the hub's `commits` at which they had them, if they are on the hub."""

    shards: list[Shard]
    commits: list[str]


class KeptVersions:
    """The node's record of one list of shards.

    Args:
        listed: The shards, as the index or the pattern gives them. Another count or size makes another record.
        cache_dir: The node's cache folder, or None for the default.
    """

    def __init__(self, listed: Sequence[Shard], cache_dir: str | None) -> None:
        self._listed = listed
        self._folder = cache_folder(cache_dir, "versions")
        described = [(shard.location, shard.count, shard.size, shard.sha256) for shard in listed]
        self._path = self._folder / digest(_FORMAT, *described)[:32]
        self._opened_at_ns = time.time_ns()

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def load(self) -> Kept | None:
        """None if there is no record, or a damaged one."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._path.read_bytes())
            pairs = zip(self._listed, record["shards"], strict=True)
            shards = [replace(shard, size=size, version=version) for shard, (size, version) in pairs]
            return Kept(shards, record["commits"])
        return None

    def save(self, kept: Kept) -> None:
        """The record has no locations, which may hold credentials."""
        record = {"shards": [(shard.size, shard.version) for shard in kept.shards], "commits": kept.commits}
        with suppress(OSError), atomic(self._path, durable=False) as file:  # the run can do without it
            file.write(json.dumps(record).encode())

    def forget(self) -> None:
        """Make the next start ask about every shard."""
        with suppress(OSError):
            self._path.unlink()

    def confirm(self, number: int, check: Callable[[], None]) -> None:
        """Call `check`, unless it has passed for that shard on this node since this process opened the shards.

        The ranks and their workers thus ask about a shard once between them.
        """
        mark = self._folder / f"{self._path.name}-{number}.checked"  # it holds the time at which the check began
        with using_cache(self._folder), locked(mark.with_suffix(".lock")):
            began = time.time_ns()
            with suppress(FileNotFoundError, ValueError):
                if self._opened_at_ns <= int(mark.read_bytes()) <= began:
                    return
            check()
            with suppress(OSError):  # on a full disk each process asks for itself
                mark.write_text(str(began))
