"""Work that every rank needs the result of, and that one rank on each node does for the others."""

import hmac
import os
import pickle
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from dtrain.distributed.world import World
from dtrain.runtime.files import CacheError, cache_folder

T = TypeVar("T")
_SIGNATURE_BYTES = 32


def once_on_each_node(work: Callable[[], T], world: World, cache_dir: str | None) -> T:
    """Every rank must call this. The first rank of each node calls `work`, and all of that node's get its result.

    It is for looking at files, which may differ from node to node. The result passes through a file in the node's
    cache, so it costs the network nothing. A rank that finds no such file calls `work` itself: a full disk only costs
    time, and if `work` raises, it does so on each of the node's ranks.

    Args:
        work: It uses no collective, and its result can be pickled. What it logs is logged by the rank that calls it.
        world: The ranks.
        cache_dir: The node's cache folder, or None for the default.
    """
    if world.control is None:
        return work()
    key = world.broadcast(secrets.token_bytes(32))
    path = _handover_path(key, cache_dir) if world.local_size > 1 else None
    results: list[T] = []  # it is empty until this rank has the result, which may itself be None
    failure = None
    try:
        if world.local_rank == 0:
            try:
                results = [work()]
            except Exception as error:  # the others are waiting, so it is raised later
                failure = error
            if path and results:
                _write(path, key, pickle.dumps(results))
        world.barrier()  # every node's file has been written
        if path and world.local_rank != 0:
            data = _read(path, key)
            results = pickle.loads(data) if data else []
        world.barrier()  # and read
    finally:
        if path and world.local_rank == 0:
            with suppress(OSError):
                path.unlink()
    if failure:
        raise failure
    return results[0] if results else work()


def _handover_path(key: bytes, cache_dir: str | None) -> Path | None:
    """A name that belongs to this call and this node, even if the cache is on a disk that nodes share."""
    place = os.fsencode(f"{socket.gethostname()} {os.getcwd()}")
    try:
        return cache_folder(cache_dir, "handover") / hmac.digest(key, place, "sha256").hex()[:32]
    except CacheError:
        return None


def _write(path: Path, key: bytes, data: bytes) -> None:
    with suppress(OSError), path.open("xb") as file:
        file.write(hmac.digest(key, data, "sha256"))
        file.write(data)


def _read(path: Path, key: bytes) -> bytes | None:
    """None unless a rank of this job wrote all of it. Others may be able to write to the cache, and it is unpickled."""
    with suppress(OSError), path.open("rb") as file:
        signature, data = file.read(_SIGNATURE_BYTES), file.read()
        if hmac.compare_digest(signature, hmac.digest(key, data, "sha256")):
            return data
    return None
