"""Choosing the network interface on which gloo listens.

Every job has a gloo process group, even beside NCCL, and gloo ignores NCCL's settings. Left alone, it listens on the
address that the host's name resolves to. On Debian and Ubuntu that is often 127.0.1.1, which no other node can reach.

The ranks have all reached the store, though, so the way to it works:

- A rank on another node than the store's takes the interface through which it reaches the store.
- A rank on the store's node, such as rank 0, takes the interface through which it reaches one of those ranks.
- If all ranks are on the store's node, they take the loopback interface.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil
import torch.distributed as dist

from dtrain.distributed.failures import is_lost_peer
from dtrain.errors import UserError
from dtrain.runtime.logs import waiting_for
from dtrain.runtime.process_state import default_variable
from dtrain.runtime.resources import limit_reached

VARIABLE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9


class _Route(NamedTuple):
    source: str  # this node's address
    destination: str

    @property
    def stays_on_node(self) -> bool:
        return self.source == self.destination or ipaddress.ip_address(self.source).is_loopback


@contextmanager
def connecting(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    """Every rank must make its gloo groups within this block. The user's GLOO_SOCKET_IFNAME wins over the choice.

    Raises:
        UserError: If gloo fails to connect. It names the interface.
    """
    with default_variable(VARIABLE, _choose_interface(store, size)):
        interface = os.environ.get(VARIABLE) or "that the host's name resolves to"
        through = f"through the interface {interface} of {socket.gethostname()}"
        cure = f"Set {VARIABLE} to an interface on which all nodes reach each other, on any port (see `ip addr`)"
        try:
            with waiting_for(f"gloo to connect the ranks {through}. {cure}"):
                yield
        except RuntimeError as error:
            if "gloo" not in str(error).lower() or is_lost_peer(error) or limit_reached(error):
                raise
            reason = str(error).strip().splitlines()[0]
            raise UserError(
                f"gloo cannot connect rank {rank} to the others {through}. {cure}. gloo says: {reason}"
            ) from error


def _choose_interface(store: dist.Store, size: int) -> str | None:
    """Every rank must call this. The result is None if the store has no address, and so shows no way."""
    host = _host_of(store)
    route = _route_to(host) if host else None
    if route and not route.stays_on_node:
        store.compare_set("network/other node", "", route.source)  # only the first to come sets it
    if store.add("network/looked", 1) == size:
        store.compare_set("network/other node", "", "none")

    if route and route.stays_on_node:
        other_node = store.get("network/other node").decode()  # `get` waits until the key exists
        route = _route_to("localhost" if other_node == "none" else other_node)
    return _interface_with(route.source) if route else None


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _route_to(host: str) -> _Route | None:
    """Connecting a UDP socket sends nothing, but has the kernel look up the route."""
    try:
        addresses = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, address in sorted(addresses, key=lambda entry: entry[0] != socket.AF_INET):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return _Route(source=probe.getsockname()[0], destination=str(address[0]))
    return None


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):  # IPv6 may end in %INTERFACE
            return name
    return None
