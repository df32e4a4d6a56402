"""The first pass over local data, in which all ranks together read each image once for its facts.

The facts are kept in the table cache. A later start reads an image again only if its file's size, mtime or ctime has
changed, and so costs one `stat` a file. No tool can set a ctime back.
"""

import os
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import xxhash

from dtrain.data.facts import FACTS, UNREADABLE, read_facts
from dtrain.data.index.table import Table
from dtrain.data.sources.base import Source
from dtrain.data.store.table_cache import TableCache, is_settled
from dtrain.distributed.world import World
from dtrain.runtime.logs import progress_bar
from dtrain.runtime.seeding import hashed

# A hash of where an image is, a hash of its file's size and times, and the ctime.
STAMP = np.dtype([("place", "<u8"), ("version", "<u8"), ("ctime", "<i8")])
_ROWS_TOGETHER = 64  # that one thread reads in a row
_THREADS = 8  # a cold disk or a network file system answers several requests in the time of one


def find_facts(source: Source, table: Table, rows: np.ndarray, cache: TableCache, world: World) -> np.ndarray:
    """Every rank must call this. It returns `FACTS` [rows, images of a sample]. Only rank 0 uses the cache."""
    began = time.time_ns()
    rank_of_row = np.arange(len(rows)) // _ROWS_TOGETHER % world.size
    is_own = rank_of_row == world.rank
    stamps = _gather(stamps_of(table, rows[is_own]), rank_of_row, world)

    entry_name = ("facts", table.root or table.containers[0])
    kept = cache.load(entry_name) if world.rank == 0 else None
    facts = world.broadcast(_look_up(stamps, kept))
    is_new = (facts["digest"] == UNREADABLE).any(axis=1)
    if not is_new.any():
        return facts

    found = _read(source, rows[is_new & is_own], images_per_sample=facts.shape[1], ranks=world.size)
    facts[is_new] = world.broadcast(_gather(found, rank_of_row[is_new], world))
    if world.rank == 0:
        is_worth_keeping = (facts["digest"] != UNREADABLE) & is_settled(stamps["ctime"], began)
        is_worth_keeping &= is_new[:, None]
        if is_worth_keeping.any():
            cache.save(entry_name, _updated(kept, stamps[is_worth_keeping], facts[is_worth_keeping]))
    return facts


def stamps_of(table: Table, rows: np.ndarray) -> np.ndarray:
    """`STAMP` [rows, images of a sample], for one `stat` of each of their containers."""
    places = table.places.take(rows, axis=0)  # of records, `take` copies ten times as fast as indexing does
    numbers, which = np.unique(places["container"], return_inverse=True)
    path, size, mtime, ctime = _stat(table, numbers)[:, which.reshape(places.shape)]

    stamps = np.zeros(places.shape, STAMP)
    stamps["place"] = hashed(hashed(path.view(np.uint64), places["offset"]), places["size"])
    stamps["version"] = hashed(hashed(hashed(0, size), mtime), ctime)
    stamps["ctime"] = ctime
    return stamps


def _stat(table: Table, numbers: np.ndarray) -> np.ndarray:
    """int64 [4, numbers]: for each of these containers, a hash of its path, its size, its mtime and its ctime."""
    paths = table.containers.text.tobytes().split(b"\0")
    found = array("q")
    with ExitStack() as stack, progress_bar(f"Checking {table.name}", len(numbers)) as advance:
        root = None
        if os.path.isdir(table.root):  # so that the system finds it once, and not for each file
            root = os.open(table.root, os.O_RDONLY)
            stack.callback(os.close, root)
        for start in range(0, len(numbers), _ROWS_TOGETHER):
            run = numbers[start : start + _ROWS_TOGETHER].tolist()
            for number in run:
                path_hash = xxhash.xxh3_64_intdigest(paths[number]) >> 1
                try:
                    status = os.stat(paths[number], dir_fd=root)
                    found.extend((path_hash, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
                except OSError:  # it is reported when it is read
                    found.extend((path_hash, -1, 0, 0))
            advance(len(run))
    return np.array(found, np.int64).reshape(-1, 4).T


def _gather(own: np.ndarray, rank_of_row: np.ndarray, world: World) -> np.ndarray:
    """Every rank must call this. Rank 0 gets all the ranks' rows, each in its place. The others get no rows."""
    shares = world.gather(own)
    if not shares:
        return own[:0]
    row_in_shares = np.argsort(np.argsort(rank_of_row, kind="stable"), kind="stable")
    return np.concatenate(shares).take(row_in_shares, axis=0)


def _look_up(stamps: np.ndarray, kept: dict[str, np.ndarray] | None) -> np.ndarray:
    """The kept facts of each image whose stamp is unchanged, and zeros for the others."""
    if not kept:
        return np.zeros(stamps.shape, FACTS)
    places = stamps["place"].ravel()
    order = np.argsort(places)  # a search in ascending order stays in the processor's cache
    found = np.empty(stamps.shape, np.int64)
    found.flat[order] = np.searchsorted(kept["place"], places[order]).clip(max=len(kept["place"]) - 1)
    facts = kept["facts"].take(found)
    facts[(kept["place"][found] != stamps["place"]) | (kept["version"][found] != stamps["version"])] = 0
    return facts


def _updated(kept: dict[str, np.ndarray] | None, stamps: np.ndarray, facts: np.ndarray) -> dict[str, np.ndarray]:
    """The entry `kept`, with these images added or replaced. It is sorted by place."""
    entry = {"place": stamps["place"], "version": stamps["version"], "facts": facts}
    if kept:
        entry = {name: np.concatenate([column, kept[name]]) for name, column in entry.items()}
    _, newest = np.unique(entry["place"], return_index=True)
    return {name: column[newest] for name, column in entry.items()}


def _read(source: Source, rows: np.ndarray, images_per_sample: int, ranks: int) -> np.ndarray:
    """This rank's share of the reading. Its progress stands for that of all `ranks`."""
    runs = [rows[start : start + _ROWS_TOGETHER].tolist() for start in range(0, len(rows), _ROWS_TOGETHER)]
    facts = [np.zeros((0, images_per_sample), FACTS)]
    with progress_bar(f"Reading {source.name}", len(rows) * ranks) as advance, ThreadPoolExecutor(_THREADS) as threads:
        for of_run in threads.map(lambda run: read_facts(source, run, images_per_sample), runs):
            facts.append(of_run)
            advance(len(of_run) * ranks)
    return np.concatenate(facts)
