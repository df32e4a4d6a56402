"""Checking, before training starts, that a source's blocks can be read in the chosen order and will mix well."""

import math

import numpy as np

from dtrain.config import BatchConfig
from dtrain.data.sources.base import Source
from dtrain.distributed.world import World
from dtrain.runtime.logs import log


def check_for_training(source: Source, block_sizes: np.ndarray, config: BatchConfig, world: World) -> None:
    """Refuse a cache that is too small for the order, and warn of what would be slow or poorly shuffled."""
    filled = block_sizes[block_sizes > 0]
    if config.shuffle == "none":
        source.check_room(min(len(filled), 2), "reading in order")
        return
    if config.shuffle == "full" or config.balance_classes:
        flag = "--balance-classes" if config.balance_classes else "--shuffle full"
        source.check_room(len(filled), f"a full shuffle ({flag}), which reads every shard all the time,")
        return

    lanes = min(config.lanes, config.batch_size)
    lanes_on_node = config.repeats * math.ceil(lanes / world.nodes)
    if lanes % world.nodes:  # a node's rows of the batch then start or end in the middle of a lane
        lanes_on_node += 1
    lanes_on_node = min(lanes, lanes_on_node)
    # Each lane holds the window that it is reading, and fetches its next one.
    at_hand = min(len(filled), 2 * config.lane_window * lanes_on_node)
    source.check_room(at_hand, f"feeding {lanes_on_node} lanes (--lanes)")
    if world.nodes > lanes:
        log.warning(f"With {world.nodes} nodes on {lanes} lanes, each shard is read by several. Raise --lanes.")
    if len(filled) > lanes * config.lane_window and _is_sorted_by_class(source, int(filled[0])):
        log.warning(
            f"The shards of {source.name} are sorted by class, so batches will be poorly mixed. "
            "Shuffle them once with `dtrain pack`, or give --shuffle full."
        )


def check_for_evaluation(source: Source, block_sizes: np.ndarray, world: World) -> None:
    """Each rank of the node holds the block that it is reading, and fetches its next one."""
    source.check_room(min(len(block_sizes), 2 * world.local_size), "evaluation")


def _is_sorted_by_class(source: Source, first_block_size: int) -> bool:
    """Whether neighbours in the first block nearly always share a label. That block is at hand already."""
    count = min(64, first_block_size)
    if source.labels_at_hand:
        labels = source.labels[:count]
    else:
        labels = np.array([source.read(index)[1] for index in range(count)])
    labels = labels.reshape(count, -1)
    return count >= 4 and bool((labels[1:] == labels[:-1]).all(1).mean() > 0.85)
