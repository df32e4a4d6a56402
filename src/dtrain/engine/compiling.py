"""`--compile`: running the train step through `torch.compile`, with kernels made for each exact image size.

Left to itself, the compiler takes a size that changes once for a size that will keep changing, and builds slower
kernels that fit any. `dynamic=False` stops that, but it also fixes every Python number, so a train step that reads
`batch.step` would be compiled again in each step. Here the batch's tensors are marked as static instead, and the
compiler starts afresh at each stage of progressive resizing. Images only grow, so the old kernels are of no more use,
and however many stages there are, they do not add up to the compiler's limit of recompilations.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from dtrain.engine.train_step import StepOutput, TrainBatch
from dtrain.runtime.logs import slow_call


class CompiledStep:
    """`module`, which takes a `TrainBatch`, compiled. Call it, and run its backward pass, inside `watched()`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._compiled: Any = None
        self._image_size: torch.Size | None = None

    def __call__(self, batch: TrainBatch) -> StepOutput:
        for tensor in (batch.images, batch.labels, batch.targets):
            torch._dynamo.mark_static(tensor)
        return self._compiled(batch)

    @contextmanager
    def watched(self, image_size: torch.Size) -> Iterator[None]:
        """Start afresh if the images have a new size. That pass compiles, and gets longer than `--hang-timeout`."""
        is_new_size = image_size != self._image_size
        if is_new_size:
            torch.compiler.reset()
            self._compiled = torch.compile(self._module)
            self._image_size = image_size
        with slow_call("Compiling") if is_new_size else nullcontext():
            yield
