"""The start and the end of a rank's part in a job.

A launcher such as torchrun or srun starts the same program once for each GPU. Each of these processes is a *rank*.
`launch` takes one rank through these stages:

1. It starts to watch for hangs and for other ranks' failures (`watchdog.py`).
2. It meets the others at a store, by the rank and the address in its environment (`rendezvous.py`).
3. It takes a device (`choose_device`) and a network (`gloo_network.py`), and joins two process groups.
4. It runs the caller's block, and an error on any rank ends all of them (`watchdog.py`).
5. It puts the process's settings back, and leaves the groups together with the others.

The first process group is torch's default one. It carries the gradients, with NCCL on GPUs and gloo on CPUs. The
second, the *control group*, always uses gloo, and carries small decisions such as "stop now". NCCL works on GPU
tensors, so reading its answer would make the host wait for all the work queued on the GPU, at every step. gloo
works on CPU tensors, so the ranks can agree while their GPUs stay busy.

After `launch` come its choices for a rank: the device, the number of threads and the precision.
"""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from dtrain.config import Config
from dtrain.distributed import flight_record, gloo_network, gpu_binding, rendezvous
from dtrain.distributed.failures import NoGpu
from dtrain.distributed.rendezvous import NEVER
from dtrain.distributed.watchdog import Watchdog
from dtrain.distributed.world import Place, World, place_from
from dtrain.runtime import resources
from dtrain.runtime.process_state import default_variable, preserve_process_state
from dtrain.runtime.seeding import digest
from dtrain.runtime.signals import allow_exit, follow_launcher, may_exit

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FILES_OF_A_GROUP = 8  # that gloo opens besides its connections


@contextmanager
def launch(config: Config) -> Iterator[tuple[World, Watchdog]]:
    """Every rank must enter this block. It joins the other ranks, and yields this rank's `World` and `Watchdog`.

    A process that no launcher started is a job with one rank. If the caller has made a process group already, that
    group is used and left open. However the block ends, the process's global settings are put back.

    Example:
        with launch(config) as (world, watchdog):
            hosts = world.gather(socket.gethostname())

    Raises:
        PeerFailed: On the other ranks, when one rank's block raises. That rank raises its own error.
    """
    callers_group = dist.is_initialized()
    place = place_from(os.environ)
    if callers_group:
        place = place._replace(rank=dist.get_rank(), size=dist.get_world_size())

    with ExitStack() as stack:
        if place.size > 1:
            stack.enter_context(allow_exit())
            follow_launcher()
        if may_exit():  # a guest leaves its host's limits alone
            resources.allow_more_open_files()
        watchdog = stack.enter_context(closing(Watchdog(place.rank, place.size, config.hang_timeout)))
        store = _open_store(place, watchdog)
        with watchdog.failing_together():
            if callers_group and "LOCAL_RANK" not in os.environ:
                place = _place_by_host_names(place, store)
            device = choose_device(config.device, place.local_rank)
            stack.enter_context(preserve_process_state(device))
            _set_up_device(device, config.deterministic, stack)
            if device.type == "cuda" and config.precision == "fp32":
                _turn_off_tf32(stack)
            world = _join_process_groups(place, store, device)
            torch.set_num_threads(config.threads or default_threads(device, world.cores))
            watchdog.restart_clock()
            yield world, watchdog
            watchdog.note_step()
            world.barrier()  # nobody stops watching while another rank may still fail

        if world.control is not None:
            world.barrier()  # no watchdog listens any more, so the rank that hosts the store may go
            # Without this gloo can abort as the process exits, and SLURM then calls a good job failed.
            if callers_group:
                dist.destroy_process_group(world.control)
            else:
                dist.destroy_process_group()


def _place_by_host_names(place: Place, store: dist.Store) -> Place:
    """Every rank must call this. Ranks that the caller has started, as by `mp.spawn`, must not all take GPU 0.

    It goes through the store, because the caller's group may be NCCL's, which needs each rank to have its GPU already.
    """
    own_host = socket.gethostname()
    store.set(f"host/{place.rank}", own_host)
    hosts_before = [store.get(f"host/{rank}").decode() for rank in range(place.rank)]  # `get` waits for the key
    return place._replace(local_rank=hosts_before.count(own_host), node=own_host)


def _open_store(place: Place, watchdog: Watchdog) -> dist.Store:
    """Every rank must call this. It returns an empty store of this launch's own, to which `watchdog` listens."""
    if place.size > 1:
        if place.rank == 0 and not dist.is_initialized():
            resources.need_open_files(2 * place.size)  # each rank and its watchdog connect to the store
        return rendezvous.connect(place, when_connected=watchdog.listen)
    store = dist.HashStore()  # in this process's memory
    watchdog.listen(store)
    return store


def _set_up_device(device: torch.device, deterministic: bool, stack: ExitStack) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN then times its algorithms and takes the fastest, which need not be the same one in every run.
        torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        # cuBLAS is deterministic only with a fixed workspace.
        stack.enter_context(default_variable("CUBLAS_WORKSPACE_CONFIG", ":4096:8"))
        enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
        torch.use_deterministic_algorithms(True, warn_only=True)
    if deterministic and device.type == "cuda":
        # With `warn_only`, the fused attention kernels stay non-deterministic. Without it, torch would refuse every
        # model that has an operator with no deterministic kernel. So attention takes the plain one.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))


def _turn_off_tf32(stack: ExitStack) -> None:
    """By default torch rounds a float32 convolution's inputs to 10 bits, so `--precision fp32` would not be float32."""
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    # torch has an older switch and a newer one. Setting the older sets both, but reading it raises if they disagree.
    for backend, precision in ((cudnn, cudnn.conv.fp32_precision), (matmul, matmul.fp32_precision)):
        if precision == "tf32":
            stack.callback(setattr, backend, "allow_tf32", True)
            backend.allow_tf32 = False


def _join_process_groups(place: Place, store: dist.Store, device: torch.device) -> World:
    """Every rank must call this. It makes the default group, unless there is one, and the control group."""
    if place.size == 1:
        return World(device=device)

    # The ranks on a node share its cores. Under srun each has an affinity mask of its own, and under torchrun all
    # have the same one. So the ranks count, in the store, how many are on each node and how many have each mask.
    node_key = f"ranks on/{place.node}"
    mask_key = f"{node_key}/{digest(sorted(resources.allowed_cores()))}"
    store.add(node_key, 1)
    store.add(mask_key, 1)

    # A gloo group connects every rank to every other.
    gloo_groups = 1 if device.type == "cuda" or dist.is_initialized() else 2
    resources.need_open_files(gloo_groups * (place.size + _FILES_OF_A_GROUP))
    with gloo_network.connecting(store, place.rank, place.size), flight_record.switched_on():
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=NEVER)
        control = dist.new_group(backend="gloo", timeout=NEVER)
        World(rank=place.rank, size=place.size, control=control).barrier()  # then every rank has been counted

    on_node = store.add(node_key, 0)
    return World(
        rank=place.rank,
        size=place.size,
        local_rank=place.local_rank,
        local_size=on_node,
        device=device,
        cores=resources.cores(sharing=store.add(mask_key, 0), on_node=on_node),
        control=control,
    )


def uses_gpu(requested: str) -> bool:
    """Whether `--device` leads to a GPU on this machine. `requested` is "auto", "cpu" or "cuda"."""
    if requested == "cpu":
        return False
    # The first asks the driver and the second the CUDA runtime. They disagree when the driver is older than torch.
    return torch.cuda.device_count() > 0 and torch.cuda.is_available()


def choose_device(requested: str, local_rank: int) -> torch.device:
    """The device of one rank: a GPU of its own if there are GPUs, and otherwise the CPU.

    Args:
        requested: The value of `--device`.
        local_rank: The rank's number among the ranks on its node.

    Raises:
        NoGpu: If GPUs are present or were asked for, but cannot be used.
    """
    if uses_gpu(requested):
        return torch.device("cuda", gpu_index(local_rank, torch.cuda.device_count(), os.environ))
    if _expects_a_gpu(requested):
        reason = "CUDA is not available"
        try:
            torch.cuda.init()  # `is_available` swallows the reason, and this raises it
        except (RuntimeError, AssertionError) as error:
            reason = str(error).strip().partition(". ")[0].rstrip(".")
        raise NoGpu(
            f"torch {torch.__version__} can use no GPU on {socket.gethostname()}: {reason}. Check "
            "CUDA_VISIBLE_DEVICES, and that torch is built for a CUDA no newer than nvidia-smi shows. Or give "
            "--device cpu."
        )
    return torch.device("cpu")


def _expects_a_gpu(requested: str) -> bool:
    """Whether falling back to the CPU would be a surprise, and a hundred times slower."""
    if requested != "auto":
        return requested == "cuda"
    if torch.cuda.device_count() > 0:
        return True
    slurm_gave_gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) > 0
    user_hid_them = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # SLURM hands out whatever its configuration calls a GPU, so the node must also have NVIDIA's device files.
    node_has_gpus = any(gpu_binding.DEVICE_FOLDER.glob("nvidia[0-9]*"))
    return slurm_gave_gpus and node_has_gpus and bool(torch.version.cuda) and not user_hid_them


def gpu_index(local_rank: int, visible: int, env: Mapping[str, str]) -> int:
    """Which of the `visible` GPUs a rank takes. Two ranks never share one, because NCCL refuses that."""
    if any(name.startswith("SLURM") for name in env):
        gpu_binding.check(visible, env)
        if gpu_binding.sees_only_its_own(visible, env):
            return 0
    if local_rank < visible:
        return local_rank
    message = (
        f"This node has more ranks than its {visible} GPU(s). "
        f"Launch with --nproc_per_node={visible} (or as many tasks per node), or give --device cpu."
    )
    if "CUDA_VISIBLE_DEVICES" in env:
        message += " If your script sets CUDA_VISIBLE_DEVICES for each rank, leave that out: each rank picks its GPU."
    raise NoGpu(message)


def default_threads(device: torch.device, cores: int) -> int:
    """The number of threads for torch's CPU operators, when `--threads` is not given.

    `OMP_NUM_THREADS` decides if the user set it. Otherwise a rank that trains on the CPU uses all of its `cores`,
    and a rank that trains on a GPU uses one, which leaves the rest to the data loader.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets the variable to 1 by itself, which would starve a CPU run that has cores to spare.
    set_by_torchrun = asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    if asked.isdigit() and int(asked) > 0 and not set_by_torchrun:
        return int(asked)
    if device.type == "cpu":
        return cores
    return 1


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype that `--precision` means on `device`. float32 stands for no autocast.

    "auto" is bfloat16 where the hardware computes in it natively. Older GPUs get float16, and other CPUs float32,
    because emulated bfloat16 is slower than either.
    """
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float16
    if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """The context in which a forward pass runs in `dtype`."""
    if device.type == "meta":  # a dry run's, which has no autocast
        return nullcontext()
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)
