"""Choosing the order in which a source's blocks are read, and checking before training that the cache allows it."""

import math

import numpy as np

from dtrain.config import BatchConfig
from dtrain.data.sources.base import Source
from dtrain.distributed.world import World
from dtrain.runtime.logs import log

_MOST_LABELS_READ = 64


def check_for_training(source: Source, block_sizes: np.ndarray, config: BatchConfig, world: World) -> None:
    """Refuse a cache that is too small for the order, and warn of what would be slow."""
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


def check_for_evaluation(source: Source, block_sizes: np.ndarray, world: World) -> None:
    """Each rank of the node holds the block that it is reading, and fetches its next one."""
    source.check_room(min(len(block_sizes), 2 * world.local_size), "evaluation")


def default_shuffle(source: Source, config: BatchConfig) -> str:
    """Blocks are read in lanes, unless they are sorted by class. A batch would then hold few classes for long."""
    if source.block_sizes is None or config.balance_classes:
        return "full"
    filled = source.block_sizes[source.block_sizes > 0]
    is_all_in_the_lanes = len(filled) <= min(config.lanes, config.batch_size) * config.lane_window
    if is_all_in_the_lanes or not _is_sorted_by_class(source, int(filled[0])):
        return "lanes"
    log.info(f"The shards of {source.name} are sorted by class, so they get --shuffle full. `dtrain pack` mixes them.")
    return "full"


def _is_sorted_by_class(source: Source, first_block_size: int) -> bool:
    """Whether neighbours share a label clearly more often than chance would have it."""
    if not source.labels_at_hand:  # then only the first block is
        labels = np.array([source.read(index)[1] for index in range(min(first_block_size, _MOST_LABELS_READ))])
        return len(labels) >= 4 and bool((labels[1:] == labels[:-1]).reshape(len(labels) - 1, -1).all(1).mean() > 0.85)
    _, kinds, counts = np.unique(source.labels, axis=0, return_inverse=True, return_counts=True)
    by_chance = ((counts / len(kinds)) ** 2).sum()
    return bool((kinds[1:] == kinds[:-1]).mean() - by_chance > 0.25 * (1 - by_chance))
