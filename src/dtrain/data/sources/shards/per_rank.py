"""Sharing a job that is done for each shard among the ranks."""

from typing import TypeVar

from dtrain.distributed.world import World

T = TypeVar("T")


def own_shards(count: int, world: World) -> range:
    """The numbers of this rank's share of `count` shards, which are dealt out like cards."""
    return range(world.rank, count, world.size)


def all_gather_by_shard(own_results: list[T], world: World) -> list[T]:
    """Every rank must call this, with a result for each of its `own_shards`. Returns all results, in shard order."""
    by_rank = world.all_gather(own_results)
    count = sum(len(results) for results in by_rank)
    return [by_rank[number % world.size][number // world.size] for number in range(count)]
