"""Saying how much a run will download, when the node's cache is too small to keep all of its shards.

What is fetched again depends on the order, the number of nodes and the validation set, which shares the cache. So the
first node's cache is played through on paper, for a sample of the run's reads, and the other nodes are taken to be
like it.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.data.loading.keeping import KeepingLoader
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.data.sampling.sampler import TrainSampler
from dtrain.data.sources.base import Source
from dtrain.data.sources.shard_set import ShardBytes, fetcher_of
from dtrain.distributed.world import World
from dtrain.errors import format_bytes
from dtrain.runtime.logs import log

_READS_PER_SHARD = 16  # with so many, hardly a shard is missed
_MOST_READS = 500_000  # the rest of the run is taken to be like the second half of what was played through
_LEAST_EPOCHS = 2  # the first starts with an empty cache, so it is unlike the rest


@dataclass(frozen=True)
class _Shards:
    """A source's shards: the index at which each ends, int64 [shards], and their bytes."""

    name: str
    ends: np.ndarray
    sizes: ShardBytes

    @classmethod
    def of(cls, name: str, source: Source) -> "_Shards | None":
        """None unless `source` has shards that are fetched."""
        if source.shards is None or source.shards.fetcher is None:
            return None
        return cls(name, np.cumsum(source.shards.sizes), source.shards.fetcher.shard_bytes())

    def holding(self, indices: np.ndarray) -> list[int]:
        """The number of the shard that holds each of these samples."""
        return np.searchsorted(self.ends, indices, side="right").tolist()

    def within(self, part: float) -> list[int]:
        """The shards that hold the first `part` of the samples."""
        (last,) = self.holding(np.array([math.ceil(self.ends[-1] * part) - 1]))
        return np.flatnonzero(np.diff(self.ends[: last + 1], prepend=0)).tolist()


class _PaperCache:
    """Evicts as the node's cache does, and adds up what it would have `fetched`."""

    def __init__(self, limit: float) -> None:
        self.fetched = 0.0
        self._room = limit
        self._sizes: OrderedDict[tuple[str, int], float] = OrderedDict()  # the least recently wanted first

    def read(self, shards: _Shards, numbers: Iterable[int]) -> None:
        for number in numbers:
            entry = (shards.name, number)
            if entry in self._sizes:
                self._sizes.move_to_end(entry)
                continue
            self.fetched += shards.sizes.fetched[number]
            self._sizes[entry] = shards.sizes.cached[number]
            self._room -= self._sizes[entry]
            while self._room < 0 and self._sizes:
                self._room += self._sizes.popitem(last=False)[1]


def announce_fetching(
    train: Prefetcher, val: Prefetcher | None, steps: range, config: ResolvedConfig, world: World
) -> None:
    """Log about how many bytes all nodes will fetch, if the shards do not all fit in a node's cache.

    Args:
        train: This rank's training batches.
        val: Its validation batches, if there are any.
        steps: The steps that are still to be taken.
        config: The run's settings.
        world: The ranks. Only rank 0 does anything.
    """
    fetcher, sampler = fetcher_of(train.source.shards), train.sampler
    if world.rank != 0 or fetcher is None or not steps or not isinstance(sampler, TrainSampler):
        return
    train_shards = _Shards.of("train", train.source)
    val_shards = _Shards.of("val", val.source) if val else None
    needed = sum(shards.sizes.cached[shards.within(1)].sum() for shards in (train_shards, val_shards) if shards)
    if train_shards is None or needed <= fetcher.cache_limit:
        return
    cache = _PaperCache(fetcher.cache_limit)
    if val and val_shards and isinstance(val.loader, KeepingLoader):  # only the first validation reads its shards
        cache.read(val_shards, val_shards.within(1 / world.nodes))
        val_shards = None
    on_node = _play_through(cache, train_shards, val_shards, sampler, steps, config, world)
    log.info(
        f"The shard cache holds {format_bytes(fetcher.cache_limit)} of the data's {format_bytes(needed)}, so "
        f"training will fetch about {format_bytes(on_node * world.nodes)} in all, if the cache starts empty. With "
        f"--cache-size {format_bytes(needed)}, no node would fetch a shard twice."
    )


def _play_through(
    cache: _PaperCache,
    train: _Shards,
    val: _Shards | None,
    sampler: TrainSampler,
    steps: range,
    config: ResolvedConfig,
    world: World,
) -> float:
    """The bytes that the first node fetches in `steps`."""
    order = sampler.order
    node_slots = math.ceil(order.batch_size / world.nodes)
    shards_on_node = math.ceil(len(train.within(1)) * config.repeats / min(world.nodes, config.lanes))
    reads_per_step = min(node_slots, _READS_PER_SHARD * shards_on_node / sampler.steps)
    val_every = config.val_every or sampler.steps
    val_on_node = val.within(1 / world.nodes) if val else []
    reads_per_epoch = (reads_per_step + len(val_on_node) / val_every) * sampler.steps
    epochs_played = max(_LEAST_EPOCHS, int(_MOST_READS / reads_per_epoch))
    last_played = min(steps.stop, steps.start + epochs_played * sampler.steps)
    draws = np.random.default_rng(0)

    fetched_by_step = {steps.start: cache.fetched}
    step = steps.start
    while step < last_played:
        # A stretch ends with its epoch, or at a validation.
        epoch, step_in_epoch = divmod(step, sampler.steps)
        end = min(last_played, (epoch + 1) * sampler.steps, (step // val_every + 1) * val_every)
        reads = draws.choice((end - step) * node_slots, math.ceil((end - step) * reads_per_step), replace=False)
        later_steps, slots = np.divmod(np.sort(reads), node_slots)
        positions = (step_in_epoch + later_steps) * order.batch_size + slots
        cache.read(train, train.holding(order.indices(epoch, positions)))
        if val and (end % val_every == 0 or end == steps.stop):
            cache.read(val, val_on_node)
        step = end
        fetched_by_step[step] = cache.fetched

    halfway = max(played for played in fetched_by_step if played <= (steps.start + step) / 2)
    later_rate = (cache.fetched - fetched_by_step[halfway]) / (step - halfway)
    return cache.fetched + later_rate * (steps.stop - step)
