"""How the ranks of a job find each other.

The launcher tells each process its rank and the number of ranks, in environment variables. The processes then meet
at a *store*: a small key-value server (`torch.distributed.TCPStore`) that torchrun or rank 0 hosts and that every
rank connects to. torch uses the store to exchange the addresses from which it builds a process group. dtrain also
uses it to report failures, because it still answers while a collective is stuck.
"""

import functools
import os
import time
import uuid
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from dtrain.distributed import slurm_store
from dtrain.distributed.world import Place
from dtrain.errors import UserError
from dtrain.runtime.logs import progress_bar, waiting_for

# The watchdog finds failures and hangs. A time-out of torch's would only cut short another rank's long download.
NEVER = timedelta(days=7)
_POLL_SECONDS = 0.02


def connect(place: Place, when_connected: Callable[[dist.Store], None]) -> dist.Store:
    """Every rank must call this. It returns a store that holds no earlier attempt's keys.

    torchrun's store outlives a restart of the ranks, and a stale key would give a rank a dead peer's address. So each
    attempt puts its keys under a new prefix. The restart count cannot be that prefix, because it differs between the
    nodes of an elastic job. Instead rank 0 invents one, and hands it over like this:

    1. Each other rank draws a ticket, by raising the counter `tickets`.
    2. Rank 0 writes the prefix to `reply/TICKET`. The ticket is new, so what a rank reads there cannot be stale.
    3. The rank raises the counter `PREFIX/joined`. Rank 0 goes on answering until all have.

    Args:
        place: This rank's.
        when_connected: Gets the store as soon as this rank has it, which on rank 0 is before the others have come.
    """
    server = _open_store(place)
    if place.rank == 0:
        prefix = uuid.uuid4().hex
    else:
        ticket = server.add("dtrain/tickets", 1)
        with waiting_for("rank 0, which has not reached the launcher's store. See its log"):
            prefix = server.get(f"dtrain/reply/{ticket}").decode()  # `get` waits until the key exists

    store = dist.PrefixStore(prefix, server)
    when_connected(store)
    if place.rank == 0:
        _hand_out_prefix(server, prefix, place.size)
    else:
        store.add("joined", 1)
    return store


def _open_store(place: Place) -> dist.Store:
    """A process keeps its store, so that a script can make one run after another.

    If rank 0 started a new store for each run, a rank that got there first would connect to the old one.
    """
    if dist.is_initialized():  # the caller has made a process group, and so has a store
        return dist.distributed_c10d._get_default_store()
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return _store_at(f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}", place.rank)
    if "SLURM_STEP_NODELIST" in os.environ:
        return slurm_store.open_store(place.rank, place.size, NEVER)
    raise UserError("RANK is set, but MASTER_ADDR or MASTER_PORT is not. Launch with torchrun or srun.")


@functools.cache
def _store_at(address: str, rank: int) -> dist.Store:
    with waiting_for(f"the store at {address}. See rank 0's log, and check MASTER_ADDR and MASTER_PORT"):
        # Told the true size, a store's host would wait here for all ranks, and could not say which are missing.
        store, _, _ = next(dist.rendezvous("env://", rank, world_size=1, timeout=NEVER))
    return store


def _hand_out_prefix(server: dist.Store, prefix: str, size: int) -> None:
    answered = 0  # an earlier attempt's tickets are answered too, which does no harm
    with progress_bar("Waiting for the other ranks") as advance:
        while server.add(f"{prefix}/joined", 0) < size - 1:
            drawn = server.add("dtrain/tickets", 0)
            if drawn > answered:
                replies = [f"dtrain/reply/{ticket}" for ticket in range(answered + 1, drawn + 1)]
                server.multi_set(replies, [prefix] * len(replies))  # type: ignore[attr-defined]
                advance(drawn - answered)
                answered = drawn
            time.sleep(_POLL_SECONDS)
