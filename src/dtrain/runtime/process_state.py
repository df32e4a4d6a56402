"""Putting back what a run or a trial changes: the settings of its whole process, and the user's objects."""

import copy
import os
import random
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from dtrain.runtime.seeding import preserve_global_rng


@contextmanager
def preserve_process_state(device: torch.device) -> Iterator[None]:
    """Undo the block's changes to global settings when it ends, whether it returns or raises.

    These are the warning filters, `cudnn.benchmark`, torch's number of threads, the current GPU, and the random
    generators of Python, numpy and torch.

    Args:
        device: Where the block will compute. CUDA is not initialised for a block that stays on the CPU.
    """
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        restore.enter_context(preserve_global_rng())
        restore.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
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


@contextmanager
def without_trace(*holders: Any, for_backward: bool = False) -> Iterator[None]:
    """Inside the block each holder, and each of its submodules, has copies of its attributes.

    So whatever the block does to a buffer, a mode, a counter, a queue or a generator goes away with the copies.

    Args:
        holders: Modules, or other objects with attributes.
        for_backward: Leave the trainable parameters in place, since DDP has a hook on each.
    """
    parts = [part for holder in holders for part in (holder.modules() if isinstance(holder, nn.Module) else [holder])]
    # A lazy layer takes its final form in its first pass, which must last.
    originals = {id(part): (part, dict(vars(part))) for part in parts if not isinstance(part, LazyModuleMixin)}
    tensors: dict[int, Tensor] = {}  # so that tied weights stay tied
    try:
        for part, attributes in originals.values():
            vars(part).update(_copied(attributes, tensors, for_backward))
        yield
    finally:
        for part, attributes in originals.values():
            vars(part).clear()
            vars(part).update(attributes)


def _copied(value: Any, tensors: dict[int, Tensor], for_backward: bool) -> Any:
    """As a nested function this would be a reference cycle, and the copies would stay on the GPU until a collection."""
    if isinstance(value, Tensor) and not (for_backward and value.requires_grad):
        if id(value) not in tensors:
            tensors[id(value)] = copy_of(value)
        return tensors[id(value)]
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | np.ndarray | set):
        return copy.deepcopy(value)
    if isinstance(value, dict | list | deque):
        container = copy.copy(value)
        for place, item in value.items() if isinstance(value, dict) else enumerate(value):
            container[place] = _copied(item, tensors, for_backward)
        return container
    return value


def copy_of(tensor: Tensor) -> Tensor:
    """A copy outside any graph, which is a parameter if `tensor` is."""
    clone = tensor.detach().clone()
    return nn.Parameter(clone, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else clone
