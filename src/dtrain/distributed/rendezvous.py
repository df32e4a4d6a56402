"""Reading the launcher's variables, and reaching a store that only this attempt's ranks share."""

import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from dtrain.errors import UserError
from dtrain.runtime.seeding import key

JOIN_SECONDS = 900


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    node: str = "0"


def place_from(env: Mapping[str, str]) -> Place:
    if "RANK" in env and "WORLD_SIZE" in env:
        node = env.get("GROUP_RANK") or socket.gethostname()
        return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), node)
    # Only srun's own tasks count: a batch script and an interactive shell also see SLURM_PROCID.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:
        rank, size, local = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
        return Place(rank, size, local, env["SLURM_NODEID"])
    return Place()


def first_host(node_list: str) -> str:
    """'gpu[07-09,12],cpu1' -> 'gpu07'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def connect(place: Place) -> dist.Store:
    timeout = timedelta(seconds=JOIN_SECONDS)
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        store, _, _ = next(dist.rendezvous("env://", place.rank, place.size, timeout=timeout))
    elif "SLURM_STEP_NODELIST" in os.environ:
        store = _slurm_store(place, timeout)
    else:
        raise UserError("RANK is set, but MASTER_ADDR or MASTER_PORT is not. Launch with torchrun or srun.")
    return dist.PrefixStore(_agree_on_attempt(store, place), store)


def _agree_on_attempt(store: dist.Store, place: Place) -> str:
    """A prefix that no earlier attempt used.

    torchrun's store outlives a restart, and its restart count differs between elastic agents. So
    rank 0 invents the prefix, and hands it to each rank under a key which that rank has just invented.
    """
    own = uuid.uuid4().hex
    if place.rank:
        store.set(f"dtrain/hello/{place.rank}", own)
        attempt = store.get(f"dtrain/reply/{own}").decode()
        store.set(f"{attempt}/joined/{place.rank}", "")
        return attempt
    deadline = time.monotonic() + JOIN_SECONDS
    missing = list(range(1, place.size))
    while missing := [rank for rank in missing if not store.check([f"{own}/joined/{rank}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"Ranks {missing} did not join within {JOIN_SECONDS} s. See their logs.")
        for rank in missing:
            if store.check([f"dtrain/hello/{rank}"]):
                store.set(f"dtrain/reply/{store.get(f'dtrain/hello/{rank}').decode()}", own)
        time.sleep(0.02)
    return own


def _slurm_store(place: Place, timeout: timedelta) -> dist.Store:
    """A store on a port that the kernel picks, so that no two jobs can collide.

    Rank 0 announces that port, with the job's name, on the first free one of a few ports derived from
    the name. The others only listen there, and pass over whatever does not greet them by that name.
    """
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ["SLURM_STEP_NODELIST"])
    name = ".".join(os.environ.get(f"SLURM_{part}", "0") for part in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    ports = [20000 + key("port", name, turn) % 12000 for turn in range(8)]
    if place.rank:
        return dist.TCPStore(host, _hear_port(host, ports, name), timeout=timeout)
    store = dist.TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
    for port in ports:
        with suppress(OSError):
            server = socket.create_server(("", port), backlog=place.size)
            greeting = f"dtrain {name} {store.port}".encode()
            threading.Thread(target=_announce, args=(server, greeting), daemon=True).start()
            return store
    raise UserError(f"Ports {ports} are all taken on {host}. Set MASTER_ADDR and MASTER_PORT.")


def _announce(server: socket.socket, greeting: bytes) -> None:
    while True:
        with suppress(ConnectionError), server.accept()[0] as peer:
            peer.sendall(greeting)


def _hear_port(host: str, ports: list[int], name: str) -> int:
    deadline = time.monotonic() + JOIN_SECONDS
    while time.monotonic() < deadline:
        for port in ports:
            with suppress(OSError), socket.create_connection((host, port), timeout=2) as peer:
                greeting, _, number = peer.recv(200).rpartition(b" ")
                if greeting == f"dtrain {name}".encode():
                    return int(number)
        time.sleep(0.2)
    raise UserError(f"Rank 0 did not answer on {host} within {JOIN_SECONDS} s. See its log.")
