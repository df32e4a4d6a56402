"""Undoing a step's changes to a model's buffers, without waiting for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor


class BufferGuard:
    """Keeps a copy of a model's buffers from before a step, to put back if the step is skipped.

    Batch norm updates its running statistics in the forward pass. If that pass overflows, they are NaN for good,
    even though the optimizer skips the step. So the trainer brackets each step:

        guard.remember()
        ...  # the forward pass, the backward pass and the update
        guard.restore_unless(grad_norm.isfinite())
    """

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in buffers:
            by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self._groups = [(_FlatCopy(group), _FlatCopy(group)) for group in by_dtype.values()]

    @torch.no_grad()
    def remember(self) -> None:
        """Copy the buffers as they are before the step."""
        for before, _ in self._groups:
            before.copy_from_buffers()

    @torch.no_grad()
    def restore_unless(self, keep: Tensor) -> None:
        """Put the remembered values back, unless `keep`, a boolean scalar on the buffers' device, is true.

        `if keep:` would make the host wait for the device at every step, so `torch.where` chooses instead.
        """
        for before, after in self._groups:
            after.copy_from_buffers()
            torch.where(keep, after.flat, before.flat, out=after.flat)
            after.copy_to_buffers()


class _FlatCopy:
    """Room for buffers of one dtype in one flat tensor, so that a step costs a few kernels, not one per buffer."""

    def __init__(self, buffers: list[Tensor]) -> None:
        sizes = [buffer.numel() for buffer in buffers]
        self.flat = buffers[0].new_empty(sum(sizes))
        self._buffers = buffers
        self._views = [part.view(buffer.shape) for part, buffer in zip(self.flat.split(sizes), buffers, strict=True)]

    def copy_from_buffers(self) -> None:
        torch._foreach_copy_(self._views, self._buffers)

    def copy_to_buffers(self) -> None:
        torch._foreach_copy_(self._buffers, self._views)
