"""Looking at every shard before a run starts, so that a missing, cut or rewritten one shows at once."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from dtrain.data.sources.shards import locations, transfer
from dtrain.data.sources.shards.index import Shard
from dtrain.data.sources.shards.per_rank import all_gather_by_shard, own_shards
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime.logs import log

_REQUEST_THREADS = 16
_MOST_BYTES_CHECKED = 500_000_000  # a plain copy of a large pack makes all of its shards look new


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


def current_checksums(shards: Sequence[Shard], label_table: str | None) -> list[str | None]:
    """The index's checksums of the measured `shards`, corrected for local ones that were rewritten beside it.

    `dtrain pack` writes `label_table` after its shards, so only a shard that is newer than that is read to find out.
    """
    checksums = [shard.sha256 for shard in shards]
    if not label_table or not os.path.exists(label_table):
        return checksums
    packed_at = os.stat(label_table).st_mtime_ns
    bytes_left = _MOST_BYTES_CHECKED
    for number, shard in enumerate(shards):
        if locations.is_remote(shard.location) or int(shard.version) <= packed_at or bytes_left <= 0:
            continue
        bytes_left -= shard.size or 0
        checksums[number] = transfer.retrying(shard.location, partial(_sha256, shard.location))
        if checksums[number] != shard.sha256:
            log.warning(
                f"The shard {shard.location} has changed since its index was written, so {label_table} may have other "
                "labels than it. Pack the data again."
            )
    return checksums


def _sha256(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
