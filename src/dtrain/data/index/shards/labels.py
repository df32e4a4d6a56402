"""All of a split's labels at once: from the table that `dtrain pack` wrote, or from a scan of every shard."""

import io
import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from dtrain.data.store import transfer
from dtrain.data.store.per_rank import all_gather_by_shard, own_shards
from dtrain.data.store.shard_files import ShardFiles
from dtrain.distributed.world import World
from dtrain.errors import UserError, format_bytes
from dtrain.runtime.files import DAMAGED_ARRAYS, atomic, cache_folder
from dtrain.runtime.logs import log
from dtrain.runtime.progress import track

# The limits on a table's size.
_MAX_HEADER_BYTES = 4096
_MAX_ROW_BYTES = 1024


class Scan(NamedTuple):
    """What the shards themselves hold.

    Attributes:
        counts: int64 [shards], the number of samples in each.
        labels: [samples], int64 if all are whole numbers and otherwise float64. Vectors are [samples, K].
        digests: Each shard's `Table.version`.
    """

    counts: np.ndarray
    labels: np.ndarray
    digests: list[str]


def read_label_table(location: str, shape: tuple[int, ...], timeout: float) -> np.ndarray | None:
    """The labels in the `.npy` table at `location`, which must have this `shape`; or None if there is no such file."""
    most_bytes = _MAX_HEADER_BYTES + _MAX_ROW_BYTES * shape[0] + 8 * math.prod(shape)
    try:
        data = transfer.read_whole(location, most_bytes, timeout)
    except transfer.Missing:
        return None
    with suppress(Exception):  # numpy raises many kinds on a damaged header
        labels = np.load(io.BytesIO(data), allow_pickle=False)["label"]
        if labels.shape == shape and labels.dtype in (np.int8, np.int64, np.float64):
            return labels.copy()
    raise UserError(f"{location} is damaged, or belongs to other shards. Restore it, or delete it.")


def scan_shards(files: ShardFiles, source_name: str, world: World, cache_dir: str | None) -> Scan:
    """Every rank must call this. Reads each shard's count and labels, unless some node's cache has them."""
    files.confirm(own_shards(len(files.shards), world))  # what was kept must be of the shards as they are
    entry = _entry(files, cache_dir)
    kept = _load(entry) if world.local_rank == 0 else None
    (rank_with_it,) = world.all_reduce_max(-1 if kept is None else world.rank)
    if rank_with_it >= 0:
        counts, labels, digests = cast(Scan, world.broadcast(kept, rank_with_it))
    else:
        _announce_scan(files, source_name)
        counts, labels, digests = _scan_together(files, world)
    if labels.ndim == 1 and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if kept is None and world.local_rank == 0:
        with suppress(OSError), atomic(entry, durable=False) as file:  # the run can do without the cache
            np.savez_compressed(file, counts=counts, labels=labels, digests=digests)
    return Scan(counts, labels, digests)


def forget_scan(files: ShardFiles, cache_dir: str | None) -> None:
    """Remove the scan of these shards from the node's cache."""
    with suppress(OSError):
        _entry(files, cache_dir).unlink()


def _entry(files: ShardFiles, cache_dir: str | None) -> Path:
    return cache_folder(cache_dir, "scans") / files.stamp()[:32]


def _load(entry: Path) -> Scan | None:
    with suppress(*DAMAGED_ARRAYS), np.load(entry) as kept:
        return Scan(kept["counts"], kept["labels"], kept["digests"].tolist())
    return None


def _announce_scan(files: ShardFiles, source_name: str) -> None:
    cost = ""
    if any(files.needs_fetch):
        size = sum(shard.size or 0 for shard in files.shards)
        cost = f": this will fetch {format_bytes(size) if size else 'all of them'}"
    log.info(
        f"No index holds the counts and labels of {source_name}, so its {len(files.shards)} shards are scanned "
        f"once{cost}. (Counts in an index, with --num-classes, spare plain training this.)"
    )


def _scan_together(files: ShardFiles, world: World) -> Scan:
    count = len(files.shards)
    numbers = own_shards(count, world)
    own_labels, own_digests = [], []
    for number in track(numbers, len(numbers), "Scanning shards"):
        table = files.table(number)
        own_labels.append(_as_npy(table.labels))
        own_digests.append(table.version().encode())
    labels_by_shard = [np.load(io.BytesIO(labels)) for labels in all_gather_by_shard(own_labels, count, world)]
    digests = [digest.decode() for digest in all_gather_by_shard(own_digests, count, world)]
    counts = np.array([len(labels) for labels in labels_by_shard], np.int64)
    filled = np.flatnonzero(counts).tolist() or [0]
    for number in filled:
        first, other = labels_by_shard[filled[0]], labels_by_shard[number]
        if other.shape[1:] != first.shape[1:]:
            raise UserError(
                f"A label has {first[0].size} value(s) in {files.name(filled[0])}, and {other[0].size} in "
                f"{files.name(number)}. Write all shards' labels alike."
            )
    return Scan(counts, np.concatenate([labels_by_shard[number] for number in filled]), digests)


def _as_npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
