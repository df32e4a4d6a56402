"""Sharing a job that is done for each of many items, such as shards, among the ranks."""

from collections.abc import Sequence
from typing import TypeVar

from dtrain.distributed.world import World

T = TypeVar("T")


def own_share(items: Sequence[T], world: World) -> Sequence[T]:
    """This rank's items. They are dealt out like cards."""
    return items[world.rank :: world.size]


def all_gather_shares(own_results: Sequence[T], world: World) -> list[T]:
    """Every rank must call this, with a result for each item of its `own_share`. Returns those of all, in order."""
    shares = world.all_gather(own_results)
    return [shares[number % world.size][number // world.size] for number in range(sum(map(len, shares)))]
