"""Running a user's objects on trial, so that they are as they were afterwards."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin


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

    def copied(value: Any) -> Any:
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
                container[place] = copied(item)
            return container
        return value

    try:
        for part, attributes in originals.values():
            vars(part).update(copied(attributes))
        yield
    finally:
        for part, attributes in originals.values():
            vars(part).clear()
            vars(part).update(attributes)


def copy_of(tensor: Tensor) -> Tensor:
    """A copy outside any graph, which is a parameter if `tensor` is."""
    clone = tensor.detach().clone()
    return nn.Parameter(clone, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else clone
