"""Finding out each shard's size and version before a run starts, with as few requests as will do.

shards                                what a start asks
remote, with checksums in the index   nothing: each is checked as it is fetched
on S3 or GCS                          their folder's listing
on the hub                            the repository's commit, if the node has kept the rest (versions.py)
other remote ones, with counts        about the first few, if the node has kept the rest
other remote ones, without counts     about each, since all of their labels are part of a run's identity
on a disk                             about each, once on each node
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from dtrain.config import DataConfig
from dtrain.data.index.shards.index import Shard
from dtrain.data.store import locations, transfer
from dtrain.data.store.per_rank import all_gather_by_shard, own_shards
from dtrain.data.store.versions import Kept, KeptVersions
from dtrain.distributed.per_node import once_on_each_node
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime.logs import log

REQUEST_THREADS = 16
FEW_SHARDS = 16  # every start asks about the first so many
_MOST_BYTES_CHECKED = 500_000_000  # a plain copy of a large pack makes all of its shards look new


class Measured(NamedTuple):
    """Shards with their sizes and versions.

    Attributes:
        shards: The shards.
        record: Where the node keeps their sizes and versions, if it does.
        is_provisional: Whether those after the first `FEW_SHARDS` come from the record, and have yet to be confirmed.
    """

    shards: list[Shard]
    record: KeptVersions | None = None
    is_provisional: bool = False


_answers: ContextVar[dict[tuple[Shard, ...], Measured] | None] = ContextVar("answers", default=None)


@contextmanager
def asking_once() -> Iterator[None]:
    """In this block, remote shards that are opened again are not asked about again.

    It is for a single process that tries out the runs of a sweep, each of which will ask for itself when it starts.
    """
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def measure_shards(shards: list[Shard], source_name: str, config: DataConfig, world: World) -> Measured:
    """Every rank must call this. Fills in the sizes and versions of `shards`, and stops at a missing or cut one."""
    distinct_locations = {shard.location for shard in shards}
    if not shards or len(distinct_locations) < len(shards):
        raise UserError(f"{source_name} names a shard twice, or none at all. List each once.")
    if not any(_needs_asking(shard) for shard in shards):
        return Measured(shards)
    if not locations.is_remote(shards[0].location):
        # Nodes cannot share this work: each one's copy of the files has its own modification times.
        measured = once_on_each_node(
            lambda: [_measure(shard, config.fetch_timeout) for shard in shards], world, config.cache_dir
        )
        return Measured(measured)

    answers = _answers.get()
    if answers is None:
        return _measure_remote(shards, config, world)
    if tuple(shards) not in answers:
        answers[tuple(shards)] = _measure_remote(shards, config, world)
    return answers[tuple(shards)]


def is_current(shard: Shard, timeout: float) -> bool:
    """Whether the measured `shard` still has its size and its version."""
    if not _needs_asking(shard):
        return True
    status = transfer.status(shard.location, timeout)
    has_its_size = status.is_encoded or status.size in (None, shard.size)
    return has_its_size and status.version == shard.version


def _measure_remote(shards: list[Shard], config: DataConfig, world: World) -> Measured:
    """Every rank must call this. Rank 0 looks for a way round asking about each shard; failing that, all ranks ask."""
    timeout = config.fetch_timeout
    if len(shards) <= FEW_SHARDS:
        return Measured(_measure_together(shards, world, timeout))
    if all(transfer.is_in_bucket(shard.location) for shard in shards):
        listed = world.broadcast(_measure_by_listing(shards, timeout) if world.rank == 0 else None)
        if listed:
            return Measured(listed)

    record = KeptVersions(shards, config.cache_dir)
    # A node drops its record when it meets a changed shard, and rank 0's is then out of date too.
    some_node_lacks_it = world.any(not record.exists())
    may_confirm_later = not some_node_lacks_it and _reads_shards_only_when_needed(shards, config)
    commits: list[str] = []
    recalled = None
    if world.rank == 0:
        commits = transfer.commits([shard.location for shard in shards], timeout)
        recalled = _recall(record, commits, may_confirm_later, timeout)
    commits, recalled = world.broadcast((commits, recalled))
    if recalled:
        return Measured(recalled, record, is_provisional=not commits)

    measured = _measure_together(shards, world, timeout)
    if world.local_rank == 0:
        record.save(Kept(measured, commits))
    return Measured(measured, record)


def _reads_shards_only_when_needed(shards: Sequence[Shard], config: DataConfig) -> bool:
    """A scan for the counts, or a cache of all images, would have to confirm every shard at once."""
    caches_images = config.cache not in ("auto", "none") or config.cache_max_side
    return not caches_images and all(shard.count is not None for shard in shards)


def _recall(record: KeptVersions, commits: list[str], may_confirm_later: bool, timeout: float) -> list[Shard] | None:
    """The shards as the node has kept them, unless there is a sign that they have changed."""
    kept = record.load()
    if kept is None or kept.commits != commits:
        return None
    if commits:
        return kept.shards
    if not may_confirm_later:
        return None
    with ThreadPoolExecutor(REQUEST_THREADS) as pool:
        first_are_current = all(pool.map(partial(is_current, timeout=timeout), kept.shards[:FEW_SHARDS]))
    return kept.shards if first_are_current else None


def _measure_by_listing(shards: Sequence[Shard], timeout: float) -> list[Shard] | None:
    """None if the shards lie in too many folders for listings to save requests, or if listing is not allowed."""
    by_folder = defaultdict(list)
    for shard in shards:
        by_folder[locations.parent(shard.location)].append(shard)
    if len(shards) <= FEW_SHARDS * len(by_folder):
        return None
    measured = {}
    for folder, its_shards in by_folder.items():
        try:
            statuses = transfer.statuses_in(folder, timeout)
        except (transfer.Denied, transfer.Missing):
            return None
        for shard in its_shards:
            measured[shard] = _measure(shard, timeout, statuses.get(locations.name_of(shard.location)))
    return [measured[shard] for shard in shards]


def _measure_together(shards: Sequence[Shard], world: World, timeout: float) -> list[Shard]:
    """Every rank must call this, and asks about its share of the shards."""

    def ask(number: int) -> bytes:
        measured = _measure(shards[number], timeout)
        return json.dumps([measured.size, measured.version]).encode()

    with ThreadPoolExecutor(REQUEST_THREADS) as pool:
        own_answers = list(pool.map(ask, own_shards(len(shards), world)))
    answers = map(json.loads, all_gather_by_shard(own_answers, len(shards), world))
    return [replace(shard, size=size, version=version) for shard, (size, version) in zip(shards, answers, strict=True)]


def _needs_asking(shard: Shard) -> bool:
    return not (shard.sha256 and locations.is_remote(shard.location))


def _measure(shard: Shard, timeout: float, status: transfer.Status | None = None) -> Shard:
    """`shard` with its size and version, which are asked for unless `status` has them."""
    if not _needs_asking(shard):
        return shard
    size, version, is_encoded = status or transfer.status(shard.location, timeout)
    if shard.size is None:
        return replace(shard, size=size, version=version)
    if size is not None and not is_encoded and size != shard.size:
        raise UserError(
            f"The shard {shard.location} has {size:,} bytes, but its index says {shard.size:,}. Restore it."
        )
    return replace(shard, version=version)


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
