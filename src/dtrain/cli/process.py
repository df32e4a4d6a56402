"""What the `dtrain` command changes in its process, which it owns. A program that calls dtrain is spared all this."""

import gc
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from dtrain.config import Config
from dtrain.runtime.resources import reuse_freed_memory

_REUSED_BYTES_FOR_IMAGES = 2**27  # 128 MB
_REUSED_BYTES_FOR_ACTIVATIONS = 2**31 - 1  # 2 GB, the most that glibc takes


def prepare_process(device: str | None = None) -> None:
    """Import torch and tune the process. A command calls this once, before it imports anything that needs torch.

    Args:
        device: The value of `--device`, or None for a command that runs no model over a data set.
    """
    _import_quickly("torchvision")
    _import_quickly("torch.utils.tensorboard", without=["boto3", "botocore"])  # for logs on S3
    from dtrain.data.transforms import kernels
    from dtrain.distributed.launch import uses_gpu

    kernels.turn_off_threads()  # the loader's workers are all the threads that images need
    if device is not None and not uses_gpu(device):
        reuse_freed_memory(_REUSED_BYTES_FOR_ACTIVATIONS)
    else:
        reuse_freed_memory(_REUSED_BYTES_FOR_IMAGES)
    warnings.filterwarnings("ignore", ".*decompression bomb")  # Pillow says it of a photo of 100 megapixels
    # DDP says this of 1x1 convolutions in channels-last layout, whose two layouts are the same in memory.
    warnings.filterwarnings("ignore", "Grad strides do not match")


def prepare_training(config: Config) -> None:
    """`prepare_process`, for a run. Its model is timm's if it names one, or leaves the choice to fine-tuning."""
    prepare_process(config.device)
    from dtrain.runs.parts import Objects
    from dtrain.runs.resolve import completed

    if (completed(config, Objects()).model or "").startswith("timm/"):
        _import_quickly("timm", without=["wandb"])  # for its training script


def _import_quickly(module: str, without: Sequence[str] = ()) -> None:
    """Keep the garbage collector from walking a library's objects again and again as they load, and once more at exit.

    `without` are packages that it loads if they are installed, for features that dtrain does not use. Each takes about
    a second. Only this import finds them missing.
    """
    if module in sys.modules:
        return
    hidden: dict[str, Any] = {name: None for name in without if name not in sys.modules}
    sys.modules.update(hidden)
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
