"""How the ranks of a job find each other.

The launcher tells each process its rank and the number of ranks, in environment variables. The processes then meet
at a *store*: a small key-value server (`torch.distributed.TCPStore`) that torchrun or rank 0 hosts and that every
rank connects to. torch uses the store to exchange the addresses from which it builds a process group. dtrain also
uses it to report failures, because it still answers while a collective is stuck.
"""

import os
import socket
import time
import uuid
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from dtrain.distributed import slurm_store
from dtrain.errors import UserError
from dtrain.runtime.slurm_job import is_srun_task

JOIN_SECONDS = 900


class Place(NamedTuple):
    """Where a process stands in its job. The default is a process on its own."""

    rank: int = 0
    size: int = 1  # the number of ranks, which torch calls the world size
    local_rank: int = 0  # the number among the ranks on this node
    node: str = "0"  # the same for all ranks on one node


def place_from(env: Mapping[str, str]) -> Place:
    """This process's place, from the variables that torchrun or srun has set in `env`."""
    if "RANK" in env and "WORLD_SIZE" in env:
        return Place(
            rank=int(env["RANK"]),
            size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            node=env.get("GROUP_RANK") or socket.gethostname(),
        )
    if is_srun_task(env):
        return Place(
            rank=int(env["SLURM_PROCID"]),
            size=int(env["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(env["SLURM_LOCALID"]),
            node=env["SLURM_NODEID"],
        )
    return Place()


def connect(place: Place) -> dist.Store:
    """Every rank must call this. It waits for the others, and returns a store that holds no earlier attempt's keys.

    torchrun's store outlives a restart of the ranks, and a stale key would give a rank a dead peer's address. So each
    attempt puts its keys under a new prefix. The restart count cannot be that prefix, because it differs between the
    nodes of an elastic job. Instead rank 0 invents one, and hands it over like this:

    1. Each other rank invents a token, and writes it to `hello/RANK`.
    2. Rank 0 writes the prefix to `reply/TOKEN`. The token is new, so what a rank reads there cannot be stale.
    3. The rank writes `PREFIX/joined/RANK`. Until then rank 0 repeats step 2, as it may have read an old token.
    """
    timeout = timedelta(seconds=JOIN_SECONDS)
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        store, _, _ = next(dist.rendezvous("env://", place.rank, place.size, timeout=timeout))
    elif "SLURM_STEP_NODELIST" in os.environ:
        store = slurm_store.open_store(place.rank, place.size, timeout)
    else:
        raise UserError("RANK is set, but MASTER_ADDR or MASTER_PORT is not. Launch with torchrun or srun.")

    if place.rank == 0:
        return dist.PrefixStore(_hand_out_prefix(store, place.size), store)
    return dist.PrefixStore(_ask_for_prefix(store, place.rank), store)


def _ask_for_prefix(store: dist.Store, rank: int) -> str:
    token = uuid.uuid4().hex
    store.set(f"dtrain/hello/{rank}", token)
    prefix = store.get(f"dtrain/reply/{token}").decode()  # `get` waits until the key exists
    store.set(f"{prefix}/joined/{rank}", "")
    return prefix


def _hand_out_prefix(store: dist.Store, size: int) -> str:
    prefix = uuid.uuid4().hex
    deadline = time.monotonic() + JOIN_SECONDS
    missing = list(range(1, size))
    while True:
        missing = [rank for rank in missing if not store.check([f"{prefix}/joined/{rank}"])]
        if not missing:
            return prefix
        if time.monotonic() > deadline:
            raise UserError(f"Ranks {missing} did not join within {JOIN_SECONDS} s. See their logs.")
        for rank in missing:
            if store.check([f"dtrain/hello/{rank}"]):
                token = store.get(f"dtrain/hello/{rank}").decode()
                store.set(f"dtrain/reply/{token}", prefix)
        time.sleep(0.02)
