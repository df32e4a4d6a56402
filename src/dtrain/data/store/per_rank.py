"""Sharing a job that is done for each of many items, such as shards, among the ranks."""

import pickle
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from dtrain.distributed.world import World

T = TypeVar("T")


def own_share(items: Sequence[T], world: World) -> Sequence[T]:
    """This rank's items. They are dealt out like cards."""
    return items[world.rank :: world.size]


def all_gather_shares(own_results: Sequence[T], count: int, world: World) -> list[T]:
    """Every rank must call this, with a result for each item of its `own_share`. Returns all `count`, in order.

    `World.all_gather` pads each rank's message to the longest, so its traffic would grow with the number of ranks.
    Here each rank writes its results into their places among zeros, and the ranks add those up.
    """
    if world.size == 1:
        return list(own_results)
    numbers = own_share(range(count), world)
    pickled = [pickle.dumps(result) for result in own_results]
    lengths = np.zeros(count, np.int64)
    lengths[numbers] = [len(result) for result in pickled]
    world.all_reduce_array(lengths)
    bounds = [0, *np.cumsum(lengths).tolist()]

    joined = np.zeros(bounds[-1], np.uint8)
    for number, result in zip(numbers, pickled, strict=True):
        joined[bounds[number] : bounds[number + 1]] = np.frombuffer(result, np.uint8)
    world.all_reduce_array(joined)
    return [pickle.loads(joined[bounds[number] : bounds[number + 1]].data) for number in range(count)]
