"""Joining the other ranks, taking a device and cores, and leaving again, cleanly or not."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from dtrain.config import SpeedConfig
from dtrain.config.redaction import redact
from dtrain.distributed import devices, rendezvous
from dtrain.distributed.watchdog import Watchdog
from dtrain.distributed.world import World
from dtrain.errors import PeerFailed, UserError
from dtrain.runtime import resources
from dtrain.runtime.signals import waiting_for_peers

# The watchdog finds failures and hangs. A time-out would only cut short another rank's long download.
_NEVER = timedelta(days=7)
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


@contextmanager
def launch(config: SpeedConfig) -> Iterator[tuple[World, Watchdog]]:
    """Within this, an error on one rank ends all, and only the first rank to fail raises its own."""
    place = rendezvous.place_from(os.environ)
    borrowed = dist.is_initialized()
    if borrowed:
        place = place._replace(rank=dist.get_rank(), size=dist.get_world_size())
        attempt = World(place.rank, place.size, control=dist.group.WORLD).broadcast(os.urandom(8).hex())
        store: dist.Store = dist.PrefixStore(attempt, dist.distributed_c10d._get_default_store())
    else:
        with waiting_for_peers():
            store = rendezvous.connect(place) if place.size > 1 else dist.HashStore()
    watchdog = Watchdog(store, place.rank, place.size)
    threads = torch.get_num_threads()
    try:
        world = _join(config, place, store)
        torch.set_num_threads(config.threads or devices.default_threads(world.device, world.cores))
        yield world, watchdog
        world.all_reduce_max(0)  # nobody leaves while another rank may still fail
    except Exception as error:
        watchdog.close()
        explained = _explain(error)
        first, message = watchdog.first_failure(describe(explained))
        watchdog.on_failure(message)
        if not first:
            time.sleep(1)  # a launcher kills the rest when one rank exits: let the first one speak
            raise PeerFailed(message) from error
        if explained is error:
            raise
        raise explained from error
    finally:
        watchdog.close()
        torch.set_num_threads(threads)
    if world.control is not None:
        world.all_reduce_max(0)  # every watchdog has stopped, so the store's host may go
        dist.destroy_process_group(world.control if borrowed else None)


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return redact(text).encode(errors="replace").decode()


def _explain(error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return UserError(
            "Out of memory. Set a smaller --micro-batch-size: gradients accumulate, so the global batch "
            f"stays the same. In evaluation, lower --eval-batch-size. ({str(error).partition('. ')[0]})"
        )
    if isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER):
        return UserError("Another rank died. Run the same command to continue from the last checkpoint.")
    return error


def _join(config: SpeedConfig, place: rendezvous.Place, store: dist.Store) -> World:
    device = devices.choose_device(config.device, place.local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not config.deterministic
    else:
        resources.reuse_freed_memory()
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    if place.size == 1:
        return World(device=device)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=_NEVER)
    control = dist.new_group(backend="gloo", timeout=_NEVER)
    mask = resources.allowed_cores()
    everyone = World(place.rank, place.size, control=control).all_gather((place.node, mask))
    neighbours = [other for node, other in everyone if node == place.node]
    cores = resources.cores(sharing=neighbours.count(mask), on_node=len(neighbours))
    return World(place.rank, place.size, place.local_rank, len(neighbours), device, cores, control)
