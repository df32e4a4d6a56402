"""Tuning that changes the whole process for good.

The `dtrain` command owns its process, so it does this. The library never does: a program that
calls `dtrain.train` keeps its own allocator, garbage collector and warning filters.
"""

import gc
import sys
import warnings

from dtrain.runtime.resources import reuse_freed_memory

_REUSED_BYTES_FOR_IMAGES = 2**27  # 128 MB
_REUSED_BYTES_FOR_ACTIVATIONS = 2**31 - 1  # 2 GB, the most that glibc takes


def prepare_process(device: str | None = None) -> None:
    """Import torch and tune the process. A command calls this once, before it imports anything that needs torch.

    Args:
        device: The value of `--device`, or None for a command that runs no model over a data set.
    """
    _import_torch_quickly()
    from dtrain.data.transforms import opencv
    from dtrain.distributed.devices import uses_gpu

    opencv.turn_off_threads()  # the loader's workers are all the threads that images need
    if device is not None and not uses_gpu(device):
        reuse_freed_memory(_REUSED_BYTES_FOR_ACTIVATIONS)
    else:
        reuse_freed_memory(_REUSED_BYTES_FOR_IMAGES)
    # DDP says this of 1x1 convolutions in channels-last layout, whose two layouts are the same in memory.
    warnings.filterwarnings("ignore", "Grad strides do not match")


def _import_torch_quickly() -> None:
    """Keep the garbage collector from walking torch's objects again and again as they load, and once more at exit."""
    if "torch" in sys.modules:
        return
    gc.disable()
    import torchvision  # noqa: F401

    gc.freeze()
    gc.enable()
