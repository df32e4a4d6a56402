"""Asking for every shard's size, so that a missing or cut shard stops a run before it starts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from dtrain.data.sources.shards import locations, transfer
from dtrain.data.sources.shards.index import Shard
from dtrain.data.sources.shards.per_rank import all_gather_by_shard, own_shards
from dtrain.distributed.world import World
from dtrain.errors import UserError

_REQUEST_THREADS = 16


def measure_shards(shards: list[Shard], source_name: str, world: World, timeout: float) -> list[Shard]:
    """Every rank must call this. Returns `shards` with their sizes and versions filled in."""
    distinct_locations = {shard.location for shard in shards}
    if not shards or len(distinct_locations) < len(shards):
        raise UserError(f"{source_name} names a shard twice, or none at all. List each once.")
    if not locations.is_remote(shards[0].location):
        # The ranks cannot share this work: each node's copy of the files has its own modification times.
        return [_measure(shard, timeout) for shard in shards]
    with ThreadPoolExecutor(_REQUEST_THREADS) as pool:
        measured = list(pool.map(lambda number: _measure(shards[number], timeout), own_shards(len(shards), world)))
    return all_gather_by_shard(measured, world)


def _measure(shard: Shard, timeout: float) -> Shard:
    if shard.sha256 and locations.is_remote(shard.location):  # it is checked as it is fetched
        return shard
    size, version = transfer.size_and_version(shard.location, timeout)
    if size is not None and shard.size is not None and size != shard.size:
        raise UserError(
            f"The shard {shard.location} has {size:,} bytes, but its index says {shard.size:,}. Restore it."
        )
    if size is None:
        size = shard.size
    return replace(shard, size=size, version=version)
