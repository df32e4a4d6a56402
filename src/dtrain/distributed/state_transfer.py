"""Sending a checkpoint's contents from one rank to the others, without copies of it.

`broadcast_object_list` would pickle the whole state, copy the pickle into a tensor, and unpickle it on each rank, which
holds three checkpoints in memory at once. Here only the structure is pickled. Each rank allocates the tensors, and
receives straight into them.
"""

import io
import pickle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dtrain.distributed.world import World
from dtrain.runtime.logs import track


class _Layout(NamedTuple):
    """A tensor without its values. The strides matter: an optimizer's state must lie in memory as its weight does."""

    storage_bytes: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StructurePickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> _Layout | None:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        self.tensors.append(value)
        return _Layout(
            storage_bytes=value.untyped_storage().nbytes(),
            dtype=value.dtype,
            offset=int(value.storage_offset()),
            shape=tuple(value.shape),
            strides=value.stride(),
        )


class _StructureUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, layout: _Layout) -> Tensor:
        storage = torch.UntypedStorage(layout.storage_bytes)
        tensor = torch.empty(0, dtype=layout.dtype).set_(storage, layout.offset, layout.shape, layout.strides)
        self.tensors.append(tensor)
        return tensor


def broadcast_state(state: Any, source: int, world: World) -> Any:
    """Every rank must call this. It returns the `state` of the rank `source`, whose tensors must be on the CPU."""
    if world.control is None:
        return state
    if world.rank == source:
        structure = io.BytesIO()
        pickler = _StructurePickler(structure)
        pickler.dump(state)
        world.broadcast(structure.getvalue(), source)
        tensors = pickler.tensors
    else:
        unpickler = _StructureUnpickler(io.BytesIO(world.broadcast(b"", source)))
        state = unpickler.load()
        tensors = unpickler.tensors

    as_bytes = [torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in tensors]
    transfers: list[Any] = [
        dist.broadcast(data, source, world.control, async_op=True) for data in as_bytes if len(data)
    ]
    for transfer in track(transfers, len(transfers), "Sharing the checkpoint"):
        transfer.wait()
    return state
