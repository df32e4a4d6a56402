"""Choosing what a rank computes with: its device, its number of threads and its precision."""

import os
from collections.abc import Mapping

import torch

from dtrain.distributed import gpu_binding
from dtrain.errors import UserError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    """
    if requested == "cuda" and torch.cuda.device_count() == 0:
        raise UserError("--device cuda: torch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    if not uses_gpu(requested):
        return torch.device("cpu")
    return torch.device("cuda", gpu_index(local_rank, torch.cuda.device_count(), os.environ))


def gpu_index(local_rank: int, visible: int, env: Mapping[str, str]) -> int:
    """Which of the `visible` GPUs a rank takes. Two ranks never share one, because NCCL refuses that."""
    gpu_binding.check(visible, env)
    if gpu_binding.sees_only_its_own(visible, env):
        return 0
    if local_rank < visible:
        return local_rank
    raise UserError(
        f"This node has more ranks than its {visible} GPU(s). "
        f"Launch with --nproc_per_node={visible} (or as many tasks per node), or give --device cpu."
    )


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


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """The context in which a forward pass runs in `dtype`."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)
