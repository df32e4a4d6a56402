"""Gradient checkpointing (`--grad-checkpointing`): saving memory by running each block's forward pass twice.

A backward pass needs the activations of the forward pass, and they take most of a step's memory. A checkpointed
block keeps only its input, and computes the rest again when the backward pass reaches it.

timm and transformers have switches of their own, but with those the second pass updates batch norm's running
statistics a second time. Here it changes nothing, so a run gives the same numbers with the flag as without it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dtrain.errors import UserError
from dtrain.models.blocks import holds_repeated_blocks, weight_count

_LAYERS_IN_A_SEGMENT = 2  # of a plain stack, counting those that have a weight matrix or a kernel


def add_checkpointing(model: nn.Module) -> None:
    """Checkpoint each of the model's blocks. Only their `forward` is replaced, so the weights keep their names."""
    remove_checkpointing(model)
    blocks = list(_blocks_in(model))
    if not blocks:
        raise UserError("--grad-checkpointing: this model has no blocks of layers to recompute. Leave the flag out.")
    for block in blocks:
        forward: Callable[..., Any] = _forward_in_segments if _is_plain_stack(block) else _forward_as_one
        block.forward = partial(forward, block)


def remove_checkpointing(model: nn.Module) -> None:
    """Undo `add_checkpointing`. A user's model may still have it from an earlier run in this process."""
    for module in model.modules():
        if getattr(vars(module).get("forward"), "func", None) in (_forward_as_one, _forward_in_segments):
            del module.forward


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of `module` that hold no repeated blocks themselves, such as a ResNet's residual blocks."""
    if _is_plain_stack(module):
        yield module
        return
    for child in module.children():
        if _is_block(child):
            yield child
        else:
            yield from _blocks_in(child)


def _is_block(module: nn.Module) -> bool:
    layers = [layer for layer in module.modules() if _is_leaf(layer)]
    if len(layers) < 2 or not weight_count(module):
        return False
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or "forward" in vars(module):
        return False
    if getattr(layers[0], "inplace", False):  # it would overwrite the input that the second pass starts from
        return False
    return not holds_repeated_blocks(module)


def _is_plain_stack(module: nn.Module) -> bool:
    """Whether `module` is a long sequence of single layers, as in VGG, with no blocks to be found in it."""
    if type(module) is not nn.Sequential:
        return False
    return all(map(_is_leaf, module)) and weight_count(module) > _LAYERS_IN_A_SEGMENT


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _forward_as_one(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # A DenseNet goes on appending to the list that it gave the block.
    args = tuple(list(arg) if isinstance(arg, list) else arg for arg in args)
    return _checkpointed(partial(type(block).forward, block, **kwargs), [block], *args)


def _forward_in_segments(stack: nn.Sequential, x: Tensor) -> Tensor:
    """Each segment begins at a layer with weights, because an activation may work in place."""
    starts = [index for index, layer in enumerate(stack) if weight_count(layer)][::_LAYERS_IN_A_SEGMENT]
    layers = list(stack)
    x = _run_in_turn(layers[: starts[0]], x)
    for start, stop in zip(starts, [*starts[1:], len(layers)], strict=True):
        x = _checkpointed(partial(_run_in_turn, layers[start:stop]), layers[start:stop], x)
    return x


def _run_in_turn(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _checkpointed(function: Callable[..., Any], modules: Sequence[nn.Module], *args: Any) -> Any:
    """Call `function`, which runs `modules`. torch repeats its random draws, such as dropout's, in the second pass."""
    if not torch.is_grad_enabled():
        return function(*args)
    if torch.compiler.is_compiling():  # a compiled graph updates its buffers once by itself
        return checkpoint(function, *args, use_reentrant=False)
    copies = [
        (layer, name, buffer.clone())
        for module in modules
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _BuffersSwapped(copies)))


class _BuffersSwapped:
    """While this is entered, the layers work on copies of their buffers from before the first pass.

    It is a class because torch enters it once for each backward pass, and a train step may take several.
    """

    def __init__(self, copies: list[tuple[nn.Module, str, Tensor]]) -> None:
        self._copies = copies

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for index, (layer, name, other) in enumerate(self._copies):
            self._copies[index] = (layer, name, layer.get_buffer(name))
            layer._buffers[name] = other
