"""Choosing what a rank computes with: its device, its number of threads and its precision."""

import os
import socket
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

    Raises:
        UserError: If GPUs are present or were asked for, but cannot be used.
    """
    if uses_gpu(requested):
        return torch.device("cuda", gpu_index(local_rank, torch.cuda.device_count(), os.environ))
    expectation = _why_a_gpu_is_expected(requested)
    if expectation:
        raise UserError(f"{expectation} on {socket.gethostname()}. {_why_cuda_fails()} Or give --device cpu.")
    return torch.device("cpu")


def _why_a_gpu_is_expected(requested: str) -> str | None:
    """The start of a message, if falling back to the CPU would be a surprise, and a hundred times slower."""
    if requested == "cpu":
        return None
    if torch.cuda.device_count() > 0:
        return f"torch counts {torch.cuda.device_count()} GPU(s), but can use none"
    if requested == "cuda":
        return "--device cuda: torch sees no GPU"
    slurm_gave_gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) > 0
    user_hid_them = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # SLURM hands out whatever its configuration calls a GPU, so the node must also have NVIDIA's device files.
    node_has_gpus = any(gpu_binding.DEVICE_FOLDER.glob("nvidia[0-9]*"))
    if slurm_gave_gpus and node_has_gpus and torch.version.cuda and not user_hid_them:
        return "SLURM gave this job GPUs, but torch sees none"
    return None


def _why_cuda_fails() -> str:
    """The cause and its cure, as sentences."""
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build from pytorch.org."
    cause = "CUDA is not available"
    try:
        torch.cuda.init()  # `is_available` swallows the reason, and this raises it
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition(". ")[0].rstrip(".")
    if "too old" in cause or "insufficient" in cause:
        return (
            f"{cause}. This torch needs a driver for CUDA {torch.version.cuda}. Update the driver, or install a torch "
            "from pytorch.org that is built for the CUDA version that nvidia-smi shows."
        )
    return f"{cause}. Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."


def gpu_index(local_rank: int, visible: int, env: Mapping[str, str]) -> int:
    """Which of the `visible` GPUs a rank takes. Two ranks never share one, because NCCL refuses that."""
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
    raise UserError(message)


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
