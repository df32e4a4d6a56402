"""torch's *flight recorder*: each rank's list of its latest collectives, with their sizes, states and stacks.

After a hang the lists show which collective never finished, and which rank never called it. torch's `torchfrtrace`
compares them.
"""

from contextlib import AbstractContextManager
from pathlib import Path

import torch
import torch.distributed as dist

from dtrain.runtime.process_state import default_variable

_COLLECTIVES_KEPT = 2000


def switched_on() -> AbstractContextManager[None]:
    """Make the first process group within this block, which is when torch reads the recorder's size."""
    return default_variable("TORCH_FR_BUFFER_SIZE", str(_COLLECTIVES_KEPT))


def write(folder: Path, rank: int) -> None:
    """Write this rank's records into `folder`, in torch's own format: `gloo_rank_N`, and with NCCL `nccl_rank_N`."""
    if not dist.is_initialized():
        return
    folder.mkdir(parents=True, exist_ok=True)
    c10d = torch._C._distributed_c10d
    (folder / f"gloo_rank_{rank}").write_bytes(c10d._dump_fr_trace())  # type: ignore[attr-defined]
    if "nccl" in dist.get_backend_config():
        (folder / f"nccl_rank_{rank}").write_bytes(c10d._dump_nccl_trace())  # type: ignore[attr-defined]


def collectives_launched() -> int:
    """How many collectives this rank has launched in the default process group."""
    try:
        return dist.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):  # there is no group yet, or its backend does not count
        return 0
