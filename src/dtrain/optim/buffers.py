"""Undoing a step's changes to a model's buffers, without waiting for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor


class BufferGuard:
    """A non-finite forward poisons batch norm's statistics even when the step is skipped."""

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in buffers:
            by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self._groups = [(live, *self._flat(live), *self._flat(live)) for live in by_dtype.values()]

    @staticmethod
    def _flat(buffers: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One tensor and views of it, so that a step costs a few kernels rather than one per buffer."""
        flat = buffers[0].new_empty(sum(buffer.numel() for buffer in buffers))
        parts = flat.split([buffer.numel() for buffer in buffers])
        return flat, [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)]

    @torch.no_grad()
    def remember(self) -> None:
        for live, _, old_views, _, _ in self._groups:
            torch._foreach_copy_(old_views, live)

    @torch.no_grad()
    def restore_unless(self, keep: Tensor) -> None:
        for live, old, _, new, new_views in self._groups:
            torch._foreach_copy_(new_views, live)
            torch.where(keep, new, old, out=new)
            torch._foreach_copy_(live, new_views)
