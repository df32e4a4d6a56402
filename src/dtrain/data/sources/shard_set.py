"""What the sampler and the loader may know of a source's shards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np


class Fetcher(Protocol):
    """Brings shards into the node's cache, because they are remote or compressed."""

    def prefetch(self, shards: Sequence[int]) -> None:
        """Start fetching these shards, the most urgent first, and keep them."""

    def check_room(self, count: int, purpose: str) -> None:
        """Refuse now if the cache cannot hold `count` shards at once. `purpose` goes into the message."""


@dataclass(frozen=True)
class ShardSet:
    """A source's samples as consecutive runs, each of which is cheap to read together."""

    sizes: np.ndarray  # int64 [shards]: the samples in each
    fetcher: Fetcher | None = None  # None if the shards are read in place

    def restricted_to(self, indices: np.ndarray) -> "ShardSet":
        """The same shards, holding only the samples `indices`, which ascend."""
        ends = np.searchsorted(indices, np.cumsum(self.sizes))
        return replace(self, sizes=np.diff(ends, prepend=0))


def fetcher_of(shards: ShardSet | None) -> Fetcher | None:
    """None for a source that is read in place, whether or not it has shards."""
    return shards.fetcher if shards else None
