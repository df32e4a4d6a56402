"""Putting back the settings that a run changes for its whole process, so that the caller finds them as they were."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from dtrain.runtime.seeding import preserve_global_rng

CUBLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def preserve_process_state(device: torch.device) -> Iterator[None]:
    """Undo the block's changes to global settings when it ends, whether it returns or raises.

    These are the warning filters, deterministic mode, `cudnn.benchmark`, the choice of attention kernels, torch's
    number of threads, the current GPU, and the random generators of Python, numpy and torch.

    Args:
        device: Where the block will compute. CUDA is not initialised for a block that stays on the CPU.
    """
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        restore.enter_context(preserve_global_rng())
        restore.enter_context(_preserve_determinism())
        restore.callback(torch.backends.cuda.enable_math_sdp, torch.backends.cuda.math_sdp_enabled())
        restore.callback(torch.backends.cuda.enable_flash_sdp, torch.backends.cuda.flash_sdp_enabled())
        restore.callback(torch.backends.cuda.enable_mem_efficient_sdp, torch.backends.cuda.mem_efficient_sdp_enabled())
        restore.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        if torch.cuda.is_initialized():
            restore.enter_context(torch.cuda.device(torch.cuda.current_device()))
        if device.type == "cuda" or torch.cuda.is_initialized():
            restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


@contextmanager
def default_variable(name: str, value: str | None) -> Iterator[None]:
    """Set an environment variable for the block only, unless it is set already or `value` is None."""
    if value is None or name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)


def _deterministic_mode() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


@contextmanager
def _preserve_determinism() -> Iterator[None]:
    enabled, warn_only = _deterministic_mode()
    benchmark = torch.backends.cudnn.benchmark
    workspace = os.environ.get(CUBLAS_VARIABLE)
    try:
        yield
    finally:
        # Setting the mode imports torch's compiler, which takes seconds, so it is set only if it has changed.
        if _deterministic_mode() != (enabled, warn_only):
            torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        if workspace is None:
            os.environ.pop(CUBLAS_VARIABLE, None)
        else:
            os.environ[CUBLAS_VARIABLE] = workspace
