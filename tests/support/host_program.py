"""A program that uses dtrain as a library, and records its process's global state before and after each use.

Usage: host_program.py SETTINGS_AS_JSON STATES_FILE
"""

import ctypes
import gc
import hashlib
import json
import os
import pickle
import random
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
import torchvision  # noqa: F401


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`: ten counters, of which the fifth is the bytes in blocks that `mmap` gave."""

    _fields_ = (("first", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("rest", ctypes.c_size_t * 5))


def allocator():
    """Left alone, glibc maps a block of 48 MB by itself. Both of dtrain's tunings put it on the heap."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        return None
    libc.mallinfo2.restype = MallocInfo
    mapped_before = libc.mallinfo2().mapped
    # Several, because the first few may fit into free space that the heap has already.
    blocks = [np.empty(48 * 2**20, np.uint8) for _ in range(8)]
    mapped = libc.mallinfo2().mapped - mapped_before
    return "maps large blocks" if mapped >= blocks[0].nbytes else "reuses large blocks"


def fingerprint(value):
    return hashlib.sha256(pickle.dumps(value)).hexdigest()


def state():
    return {
        "warning filters": [repr(entry) for entry in warnings.filters],
        "allocator": allocator(),
        "garbage collector": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()],
        "deterministic mode": torch.get_deterministic_debug_mode(),
        "cuBLAS workspace": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "threads": torch.get_num_threads(),
        "signal handlers": [repr(signal.getsignal(number)) for number in signal.Signals],
        "random": fingerprint(random.getstate()),
        "numpy.random": fingerprint(np.random.get_state()),
        "torch generator": fingerprint(torch.get_rng_state().tolist()),
        "CUDA initialised": torch.cuda.is_initialized(),
    }


def failing_loss(outputs, targets):
    raise ZeroDivisionError


def main(settings, states_file):
    torch.set_num_threads(3)
    torch.backends.cudnn.benchmark = True
    signal.signal(signal.SIGUSR1, lambda number, frame: None)
    states = {"before": state()}

    import dtrain

    for name in dtrain.__all__:
        getattr(dtrain, name)
    states["imported"] = state()

    dtrain.train(dtrain.Config(**settings))
    states["returned"] = state()

    try:
        dtrain.train(dtrain.Config(**settings | {"out": settings["out"] + "-failing"}), loss=failing_loss)
    except ZeroDivisionError:
        states["raised"] = state()

    from dtrain.cli.main import run

    run(["eval", settings["out"], "--model", settings["model"], "--device", "cpu"])
    states["command"] = state()
    Path(states_file).write_text(json.dumps(states))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
