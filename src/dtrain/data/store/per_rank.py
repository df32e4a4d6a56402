"""Sharing a job that is done for each shard among the ranks."""

from collections.abc import Sequence

import numpy as np

from dtrain.distributed.world import World


def own_shards(count: int, world: World) -> range:
    """The numbers of this rank's share of `count` shards, which are dealt out like cards."""
    return range(world.rank, count, world.size)


def all_gather_by_shard(own_results: Sequence[bytes], count: int, world: World) -> list[bytes]:
    """Every rank must call this, with a result for each of its `own_shards`. Returns all `count`, in shard order.

    `World.all_gather` pads each rank's message to the longest, so its traffic would grow with the number of ranks.
    Here each rank writes its results into their places among zeros, and the ranks add those up.
    """
    numbers = own_shards(count, world)
    lengths = np.zeros(count, np.int64)
    lengths[numbers] = [len(result) for result in own_results]
    world.all_reduce_array(lengths)
    bounds = [0, *np.cumsum(lengths).tolist()]

    joined = np.zeros(bounds[-1], np.uint8)
    for number, result in zip(numbers, own_results, strict=True):
        joined[bounds[number] : bounds[number + 1]] = np.frombuffer(result, np.uint8)
    world.all_reduce_array(joined)
    return [joined[bounds[number] : bounds[number + 1]].tobytes() for number in range(count)]
