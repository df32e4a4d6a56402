"""Work that every rank needs the result of, and that one rank on each node does for the others."""

import hmac
import os
import pickle
import secrets
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from dtrain.distributed.world import World

T = TypeVar("T")


def once_on_each_node(work: Callable[[], T], world: World) -> T:
    """Every rank must call this. The first rank of each node calls `work`, and all of that node's get its result.

    It is for looking at files, which may differ from node to node. The result passes through a temporary file, so it
    costs the network nothing. A rank that finds no such file calls `work` itself: a full disk only costs time, and if
    `work` raises, it does so on each of the node's ranks.

    Args:
        work: It uses no collective, and its result can be pickled. What it logs is logged by the rank that calls it.
        world: The ranks.
    """
    if world.control is None:
        return work()
    # Nobody else can guess the name. It differs between nodes, even if they share their temporary folder.
    place = os.fsencode(f"{socket.gethostname()} {os.getcwd()}")
    name = hmac.digest(world.broadcast(secrets.token_bytes(32)), place, "sha256").hex()[:32]
    path = Path(tempfile.gettempdir(), f"dtrain-{name}")
    results: list[T] = []  # it is empty until this rank has the result, which may itself be None
    failure = None
    try:
        if world.local_rank == 0:
            try:
                results = [work()]
            except Exception as error:  # the others are waiting, so it is raised later
                failure = error
            if results and world.local_size > 1:
                with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    pickle.dump(results, file)
        world.barrier()  # every node's file has been written
        if world.local_rank != 0:
            with suppress(OSError, EOFError, pickle.UnpicklingError):  # it is missing, or cut by a full disk
                results = pickle.loads(path.read_bytes())
        world.barrier()  # and read
    finally:
        if world.local_rank == 0:
            with suppress(OSError):
                path.unlink()
    if failure:
        raise failure
    return results[0] if results else work()
