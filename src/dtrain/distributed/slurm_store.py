"""A store for ranks that srun started, which names no address for them to meet at.

Rank 0 hosts the store, on the job's first node. A fixed port would collide with another job on that node, so the
kernel picks a free one, and the other ranks have to learn which. Every rank derives the same few *meeting ports*
from the job's id. Rank 0 listens on the first of them that is free, and greets each caller with the job's id and the
store's port. The other ranks try the meeting ports in turn, and pass over whatever does not greet them with that id.
"""

import functools
import os
import re
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from dtrain.errors import UserError
from dtrain.runtime.logs import waiting_for
from dtrain.runtime.seeding import key

_MEETING_PORTS = range(20000, 32000)  # below the ports that Linux gives to outgoing connections
_PORTS_TRIED = 8


@functools.cache  # the greeting names one store, for as long as rank 0 lives
def open_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Every rank must call this. Rank 0 starts the store, with `timeout` for its calls. The others wait for it."""
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ["SLURM_STEP_NODELIST"])
    job = ".".join(os.environ.get(name, "0") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"))
    ports = [_MEETING_PORTS[key("port", job, turn) % len(_MEETING_PORTS)] for turn in range(_PORTS_TRIED)]
    if rank != 0:
        with waiting_for(f"rank 0 to answer on {host}, at one of the ports {ports}. See its log"):
            return dist.TCPStore(host, _ask_for_store_port(host, ports, job), timeout=timeout)

    store = dist.TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
    for port in ports:
        try:
            server = socket.create_server(("", port), backlog=size)
        except OSError:
            continue
        greeting = f"dtrain {job} {store.port}".encode()
        threading.Thread(target=_greet_callers, args=(server, greeting), daemon=True).start()
        return store
    raise UserError(f"Ports {ports} are all taken on {host}. Set MASTER_ADDR and MASTER_PORT.")


def first_host(node_list: str) -> str:
    """The first name in one of SLURM's node lists: "gpu[07-09,12],cpu1" gives "gpu07"."""
    with_first_numbers = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return with_first_numbers.split(",")[0]


def _greet_callers(server: socket.socket, greeting: bytes) -> None:
    while True:
        with suppress(ConnectionError):
            caller, _ = server.accept()
            with caller:
                caller.sendall(greeting)


def _ask_for_store_port(host: str, ports: list[int], job: str) -> int:
    while True:  # the watchdog ends a wait that is too long
        for port in ports:
            with suppress(OSError), socket.create_connection((host, port), timeout=2) as connection:
                greeting, _, store_port = connection.recv(200).rpartition(b" ")
                if greeting == f"dtrain {job}".encode():
                    return int(store_port)
        time.sleep(0.2)
