"""What the sampler and the loader may know of a source's shards. The details are in shards/."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np


class ShardBytes(NamedTuple):
    """What each shard takes to download, and what it then takes in the cache. Both are float64 [shards]."""

    fetched: np.ndarray
    cached: np.ndarray


class Fetcher(Protocol):
    """Brings shards into the node's cache, because they are remote or compressed."""

    cache_limit: int  # in bytes

    def shard_bytes(self) -> ShardBytes:
        """The shards' sizes. Where they are not known, one shard is fetched and the rest are estimated."""

    def prefetch(self, shards: Sequence[int]) -> None:
        """Start fetching the shards with these numbers, the most urgent first, and keep them. Returns at once."""

    def check_room(self, count: int, purpose: str) -> None:
        """Raise a `UserError` if the cache cannot hold `count` shards at once. `purpose` goes into the message."""


@dataclass(frozen=True)
class ShardSet:
    """A source's samples as consecutive runs, each of which is cheap to read together.

    With `sizes` of [3, 2], samples 0 to 2 are in shard 0, and samples 3 and 4 in shard 1.

    Attributes:
        sizes: int64 [shards], the number of samples in each. A shard may be empty.
        fetcher: None if the shards are read in place.
    """

    sizes: np.ndarray
    fetcher: Fetcher | None = None

    def restricted_to(self, indices: np.ndarray) -> "ShardSet":
        """The same shards, holding only the samples `indices`, which ascend."""
        ends = np.searchsorted(indices, np.cumsum(self.sizes))
        return replace(self, sizes=np.diff(ends, prepend=0))


def fetcher_of(shards: ShardSet | None) -> Fetcher | None:
    """The fetcher of `source.shards`. None for a source that is read in place, whether or not it has shards."""
    return shards.fetcher if shards else None
