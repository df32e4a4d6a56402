"""The first pass over data that lies in blocks, such as shards. Each rank reads whole blocks, from start to end.

The table cache has an entry for each block, so a later start reads only those that have changed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtrain.data.facts import FACTS, UNREADABLE, read_facts
from dtrain.data.sources.base import Source
from dtrain.data.store.per_rank import all_gather_shares, own_share
from dtrain.data.store.table_cache import TableCache
from dtrain.distributed.world import World
from dtrain.runtime.logs import progress_bar

_ROWS_TOGETHER = 64


class BlockFacts:
    """The facts of a source's samples, as far as they have been asked for.

    Args:
        source: The samples.
        starts: Each block's first row, and then the number of rows.
        images: The images of a sample.
        cache: The table cache.
        entry_name: Given a block's number, it returns all that the block's images depend on.
    """

    def __init__(
        self,
        source: Source,
        starts: Sequence[int],
        images: int,
        cache: TableCache,
        entry_name: Callable[[int], tuple[Any, ...]],
    ) -> None:
        self._source = source
        self._starts = starts
        self._cache = cache
        self._entry_name = entry_name
        self._facts = np.zeros((starts[-1], images), FACTS)
        self._is_known = np.zeros(starts[-1], bool)

    def known(self, rows: np.ndarray) -> np.ndarray | None:
        """See `Source.known_facts`."""
        return self._facts[rows] if self._is_known[rows].all() else None

    def find(self, world: World, rows: np.ndarray) -> np.ndarray:
        """Every rank must call this. See `Source.facts`."""
        is_wanted = np.zeros(len(self._facts), bool)
        is_wanted[rows] = True
        new = np.flatnonzero(is_wanted & ~self._is_known)
        if len(new):
            by_block = np.split(new, np.searchsorted(new, self._starts[1:-1]))
            blocks = [(number, its_rows) for number, its_rows in enumerate(by_block) if len(its_rows)]
            own = own_share(blocks, world)
            own_count = sum(len(its_rows) for _, its_rows in own)
            with progress_bar(f"Reading {self._source.name}", own_count * world.size) as advance:
                found = [self._of_block(*block, lambda done: advance(done * world.size)) for block in own]
            self._facts[new] = np.concatenate(all_gather_shares(found, len(blocks), world))
            self._is_known[new] = True
        return self._facts[rows]

    def _of_block(self, number: int, rows: np.ndarray, advance: Callable[[int], None]) -> np.ndarray:
        first, end = self._starts[number : number + 2]
        name = ("facts of a block", *self._entry_name(number), end - first)
        kept = self._cache.load(name)
        facts = kept["facts"] if kept else np.zeros_like(self._facts[first:end])
        unread = rows[(facts["digest"][rows - first] == UNREADABLE).any(axis=1)]
        advance(len(rows) - len(unread))
        for start in range(0, len(unread), _ROWS_TOGETHER):
            together = unread[start : start + _ROWS_TOGETHER]
            facts[together - first] = read_facts(self._source, together.tolist(), facts.shape[1])
            advance(len(together))
        if len(unread):
            self._cache.save(name, {"facts": facts})
        return facts[rows - first]
