"""Checking, before training starts, that shards can be read in the chosen order and will mix well."""

import math

import numpy as np

from dtrain.config import BatchConfig
from dtrain.data.sources.base import Source
from dtrain.data.sources.shard_set import ShardSet
from dtrain.distributed.world import World
from dtrain.runtime.logs import log


def check_for_training(source: Source, shards: ShardSet, config: BatchConfig, world: World) -> None:
    """Refuse a cache that is too small for the order, and warn of what would be slow or poorly shuffled."""
    filled = int(np.count_nonzero(shards.sizes))
    if config.shuffle == "none":
        _check_room(shards, min(filled, 2), "reading in order")
        return
    if config.shuffle == "full" or config.balance_classes:
        flag = "--balance-classes" if config.balance_classes else "--shuffle full"
        _check_room(shards, filled, f"a full shuffle ({flag}), which reads every shard all the time,")
        return

    lanes = min(config.lanes, config.batch_size)
    lanes_on_node = config.repeats * math.ceil(lanes / world.nodes)
    if lanes % world.nodes:  # a node's rows of the batch then start or end in the middle of a lane
        lanes_on_node += 1
    lanes_on_node = min(lanes, lanes_on_node)
    # Each lane holds the window that it is reading, and fetches its next one.
    at_hand = min(filled, 2 * config.lane_window * lanes_on_node)
    _check_room(shards, at_hand, f"feeding {lanes_on_node} lanes (--lanes)")
    if world.nodes > lanes:
        log.warning(f"With {world.nodes} nodes on {lanes} lanes, each shard is read by several. Raise --lanes.")
    if filled > lanes * config.lane_window and _is_sorted_by_class(source, shards):
        log.warning(
            f"The shards of {source.name} are sorted by class, so batches will be poorly mixed. "
            "Shuffle them once with `dtrain pack`, or give --shuffle full."
        )


def check_for_evaluation(shards: ShardSet, world: World) -> None:
    """Each rank of the node holds the shard that it is reading, and fetches its next one."""
    _check_room(shards, min(len(shards.sizes), 2 * world.local_size), "evaluation")


def _check_room(shards: ShardSet, count: int, purpose: str) -> None:
    if shards.fetcher:
        shards.fetcher.check_room(count, purpose)


def _is_sorted_by_class(source: Source, shards: ShardSet) -> bool:
    """Whether neighbours in the first shard nearly always share a label. That shard is at hand already."""
    count = min(64, int(shards.sizes[shards.sizes > 0][0]))
    if source.labels_at_hand:
        labels = source.labels[:count]
    else:
        labels = np.array([source.read(index)[1] for index in range(count)])
    labels = labels.reshape(count, -1)
    return count >= 4 and bool((labels[1:] == labels[:-1]).all(1).mean() > 0.85)
