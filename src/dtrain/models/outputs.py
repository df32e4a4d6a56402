"""Reading a model's output."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dtrain.errors import UserError


def logits_of(output: Any) -> tuple[Tensor, list[Tensor]]:
    """The main output, and those of auxiliary heads."""
    if isinstance(output, Tensor):
        return output, []
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"], []
    if isinstance(output, tuple | list) and output and isinstance(main := output[0], Tensor):
        return main, [other for other in output[1:] if isinstance(other, Tensor) and other.shape == main.shape]
    raise UserError(f"The model returns {type(output).__name__}. It must return logits, [batch, classes].")


def set_eval_flip(model: nn.Module, on: bool) -> None:
    """A hook, so that the weights keep their names, and averages, exports and loaded models all do the same."""
    for number, hook in list(model._forward_hooks.items()):  # a user's model may have been here before
        if hook is _average_with_mirror:
            del model._forward_hooks[number]
    if on:
        model.register_forward_hook(_average_with_mirror)


def _average_with_mirror(model: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
    if model.training:
        return output
    return (logits_of(output)[0] + logits_of(model.forward(inputs[0].flip(3)))[0]) / 2
