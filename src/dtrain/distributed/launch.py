"""Joining the other ranks, taking a device and cores, and leaving again, cleanly or not."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from dtrain.config import SpeedConfig
from dtrain.config.redaction import redact
from dtrain.distributed import rendezvous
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
        torch.set_num_threads(config.threads or _threads(world))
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
    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if config.device == "cuda" and not gpus:
        raise UserError("--device cuda: torch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    device = torch.device("cpu")
    if gpus and torch.cuda.is_available():
        device = torch.device("cuda", gpu_index(place.local_rank, gpus, os.environ))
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


def gpu_index(local_rank: int, visible: int, env: Mapping[str, str]) -> int:
    if local_rank < visible:
        return local_rank
    if visible == 1 and "SLURM_GPUS_PER_TASK" in env and "LOCAL_RANK" not in env:
        return 0  # srun shows each task only its own GPU
    raise UserError(
        f"This node has more ranks than its {visible} GPU(s). "
        f"Launch with --nproc_per_node={visible} (or as many tasks per node), or give --device cpu."
    )


def _threads(world: World) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    torchrun_default = asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    if asked.isdigit() and int(asked) and not torchrun_default:
        return int(asked)
    return world.cores if world.device.type == "cpu" else 1


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32
