"""`--compile`: running the train step through `torch.compile`, with kernels made for each exact image size.

Left to itself, the compiler takes a size that changes once for a size that will keep changing, and builds slower
kernels that fit any. `dynamic=False` stops that, but it also fixes every Python number, so a train step that reads
`batch.step` would be compiled again in each step. Here the batch's tensors are marked as static instead, and the
compiler starts afresh at each stage of progressive resizing. Images only grow, so the old kernels are of no more use,
and however many stages there are, they do not add up to the compiler's limit of recompilations.

Some values of `--compile-mode` also record the kernels as *CUDA graphs*, which the host launches in one call. A graph
writes its outputs to the same memory in each replay, so whatever must outlast the next micro-batch is copied here.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from dtrain.engine.train_step import StepOutput, TrainBatch
from dtrain.runtime.logs import slow_call

_MODES_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


class CompiledStep:
    """`module`, which takes a `TrainBatch`, compiled. Call it, and run its backward pass, inside `micro_batch()`."""

    def __init__(self, module: nn.Module, mode: str | None) -> None:
        self._module = module
        self._mode = mode
        self._replays_graphs = mode in _MODES_WITH_CUDA_GRAPHS
        self._compiled: Any = None
        self._image_size: torch.Size | None = None

    def __call__(self, batch: TrainBatch) -> StepOutput:
        for tensor in (batch.images, batch.labels, batch.targets):
            torch._dynamo.mark_static(tensor)
        output = self._compiled(batch)
        if not self._replays_graphs:
            return output
        logits = None if output.logits is None else output.logits.clone()
        return StepOutput(output.loss.clone(), logits, {name: value.clone() for name, value in output.scalars.items()})

    @contextmanager
    def micro_batch(self, image_size: torch.Size, is_last: bool) -> Iterator[None]:
        """Start afresh if the images have a new size. That pass compiles, and gets longer than `--hang-timeout`."""
        is_new_size = image_size != self._image_size
        if is_new_size:
            torch.compiler.reset()
            self._compiled = torch.compile(self._module, mode=self._mode)
            self._image_size = image_size
        without_gradient = []
        if self._replays_graphs:
            torch.compiler.cudagraph_mark_step_begin()  # nothing of the last replay is needed any more
            if not is_last:
                without_gradient = [parameter for parameter in self._module.parameters() if parameter.grad is None]
        with slow_call("Compiling") if is_new_size else nullcontext():
            yield
        _copy_gradients([parameter for parameter in without_gradient if parameter.grad is not None])


def _copy_gradients(parameters: list[Any]) -> None:
    """A parameter's first gradient is the graph's own output. Later ones are added to it, so it must move out."""
    if not parameters:
        return
    copies = [torch.empty_like(parameter.grad) for parameter in parameters]
    torch._foreach_copy_(copies, [parameter.grad for parameter in parameters])
    for parameter, copy in zip(parameters, copies, strict=True):
        parameter.grad = copy
