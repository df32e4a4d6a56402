"""Sharing a job that is done for each of many items, such as shards, among the ranks."""

import pickle
from collections.abc import Sequence
from typing import TypeVar

from dtrain.distributed.world import World

T = TypeVar("T")


def own_share(items: Sequence[T], world: World) -> Sequence[T]:
    """This rank's items. They are dealt out like cards."""
    return items[world.rank :: world.size]


def all_gather_shares(own_results: Sequence[T], count: int, world: World) -> list[T]:
    """Every rank must call this, with a result for each item of its `own_share`. Returns all `count`, in order.

    Each result is pickled alone, so that what a rank receives does not grow with the number of ranks.
    """
    shares = world.gather([pickle.dumps(result) for result in own_results])
    in_order = [shares[number % world.size][number // world.size] for number in range(count)] if shares else []
    return [pickle.loads(result) for result in world.broadcast(in_order)]
