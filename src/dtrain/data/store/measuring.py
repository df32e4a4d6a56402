"""Finding out the size and version of every shard before a run starts, with as few requests as will do.

shards                                what a start asks
remote, with checksums in the index   nothing: each is checked as it is fetched
on S3, GCS or the hub                 their folder's listing
other remote ones                     about each, shared among the ranks
on a disk                             about each, once on each node
"""

import os
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from dtrain.data.store import locations, transfer
from dtrain.data.store.blame import raise_unless_of_the_file
from dtrain.data.store.per_rank import all_gather_shares, own_share
from dtrain.data.store.shard import Shard
from dtrain.distributed.world import World, once_on_each_node
from dtrain.errors import UserError
from dtrain.runtime.logs import track
from dtrain.runtime.seeding import digest

_THREADS = 16
_FEWEST_TO_LIST = 16  # for fewer shards a listing, which may be long, saves nothing
# A file that is younger than a tick of its file system's clock could change again without showing it.
_SECOND_NS = 1_000_000_000
_FINE_TICK_NS = 20_000_000


def measure_shards(shards: Sequence[Shard], name: str, timeout: float, world: World) -> list[Shard]:
    """Every rank must call this. It fills in each shard's size, version and cache key, and stops at a missing one.

    `name` is what messages call the shards, and `timeout` the seconds to wait for a silent server.
    """
    if not shards or len({shard.location for shard in shards}) < len(shards):
        raise UserError(f"{name} names a shard twice, or none at all. List each once.")
    to_ask = [shard.location for shard in shards if shard.is_remote and not shard.sha256]
    statuses = _ask_servers(to_ask, timeout, world) if to_ask else {}
    paths = [shard.location for shard in shards if not shard.is_remote]
    if paths:  # nodes cannot share this work: each one's copy of the files has its own dates
        statuses |= once_on_each_node(lambda: _local_statuses(paths), world)
    this_start = world.broadcast(secrets.token_hex())
    return [_measured(shard, statuses.get(shard.location), this_start) for shard in shards]


def _measured(shard: Shard, status: transfer.Status | None, this_start: str) -> Shard:
    """`shard` with what `status` says. Without one, it is known by its checksum.

    A shard with no version gets `this_start` in its cache key, so that no later start finds its copy.
    """
    if status is None:
        return replace(shard, cache_key=digest(shard.sha256))
    size = status.size if shard.size is None else shard.size
    if status.size not in (None, size) and not status.is_encoded:
        raise UserError(f"The shard {shard.name} has {status.size:,} bytes, but its index says {size:,}. Restore it.")
    location = shard.location if shard.is_remote else os.path.abspath(shard.location)
    cache_key = digest(location, size, status.version or this_start)
    return replace(shard, size=size, version=status.version, cache_key=cache_key)


def _local_statuses(paths: Sequence[str]) -> dict[str, transfer.Status]:
    """Each file's size and dates. It returns once a further change to any of them is sure to give it another ctime."""
    statuses = {}
    settled_at = 0
    for path in track(paths, len(paths), "Checking shards"):
        try:
            found = os.stat(path)
        except FileNotFoundError:
            raise UserError(f"The shard {path} does not exist. Check its name, or restore it.") from None
        except OSError as error:
            raise_unless_of_the_file(error, path)
            raise UserError(f"Cannot open the shard {path}: {error.strerror}. Check its permissions.") from None
        statuses[path] = transfer.Status(found.st_size, f"{found.st_mtime_ns} {found.st_ctime_ns}")
        tick = _FINE_TICK_NS if found.st_ctime_ns % _SECOND_NS else _SECOND_NS
        settled_at = max(settled_at, min(found.st_ctime_ns, time.time_ns()) + tick)
    time.sleep(max(0, settled_at - time.time_ns()) / _SECOND_NS)
    return statuses


def is_unchanged(shard: Shard, status: os.stat_result) -> bool:
    """Whether the local `shard` has not been written to since it was measured. A `chmod` must not stop a run."""
    return status.st_size == shard.size and shard.version.startswith(f"{status.st_mtime_ns} ")


def _ask_servers(to_ask: list[str], timeout: float, world: World) -> dict[str, transfer.Status]:
    """Every rank must call this. Rank 0 lists the folders that can be listed, and all ranks ask about the rest."""
    statuses = world.broadcast(_from_listings(to_ask, timeout) if world.rank == 0 else {})
    rest = [location for location in to_ask if location not in statuses]
    if rest:
        own = own_share(rest, world)
        with ThreadPoolExecutor(_THREADS) as pool:
            answers = pool.map(lambda location: transfer.status(location, timeout), own)
            own_statuses = list(track(answers, len(own), "Checking shards"))
        statuses |= zip(rest, all_gather_shares(own_statuses, len(rest), world), strict=True)
    return statuses


def _from_listings(to_ask: list[str], timeout: float) -> dict[str, transfer.Status]:
    by_folder = defaultdict(list)
    for location in filter(transfer.can_list, to_ask):
        by_folder[locations.parent(location)].append(location)
    statuses = {}
    for folder, in_folder in by_folder.items():
        if len(in_folder) > _FEWEST_TO_LIST:
            with suppress(transfer.Denied, transfer.Missing):  # a bucket may allow reading, but not listing
                listed = transfer.statuses_in(folder, timeout)
                for location in in_folder:
                    if locations.name_of(location) in listed:
                        statuses[location] = listed[locations.name_of(location)]
    return statuses
