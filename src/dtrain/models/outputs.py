"""A model's output: finding the logits in it, and averaging them over mirror images (`--eval-flip`)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.errors import UserError


def logits_of(output: Any) -> tuple[Tensor, list[Tensor]]:
    """Find the logits in whatever a model returned.

    Args:
        output: A tensor, a mapping with the key `logits`, or a tuple or list that starts with the logits.

    Returns:
        The logits, shaped [batch, classes], and what may be the logits of auxiliary heads, such as Inception's. Every
        later tensor in a tuple or list that has the shape of the first is listed.
    """
    if isinstance(output, Tensor):
        return output, []
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"], []
    if isinstance(output, tuple | list) and output and isinstance(output[0], Tensor):
        logits, *others = output
        auxiliary = [other for other in others if isinstance(other, Tensor) and other.shape == logits.shape]
        return logits, auxiliary
    raise UserError(f"The model returns {type(output).__name__}. It must return logits, [batch, classes].")


def check_model(
    model: nn.Module, name: str, images: Tensor, num_outputs: int, cure: str = "Check --image-size and --channels."
) -> Any:
    """Return the model's output for a trial batch, or explain what is wrong if no fitting logits come out.

    `cure` ends the message if the model fails on the images.
    """
    try:
        output = model(images)
        logits, _ = logits_of(output)
    except (RuntimeError, AssertionError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError | UserError) or "allocate memory" in str(error):
            raise
        shape = "x".join(map(str, images.shape[1:]))
        raise UserError(f"--model {name} fails on {shape} images: {str(error).rstrip('.')}. {cure}") from error
    is_flat_single_output = num_outputs == 1 and logits.shape == (len(images),)
    if logits.shape != (len(images), num_outputs) and not is_flat_single_output:
        raise UserError(
            f"--model {name} gives outputs shaped {list(logits.shape)} for {len(images)} images, but the data has "
            f"{num_outputs} classes. Build the head with num_classes, or set --num-classes."
        )
    return output


def declares_auxiliary_heads(model: nn.Module, output: Any) -> bool:
    """Whether the further outputs are known for auxiliary heads, in either way that Inception and GoogLeNet say so."""
    fields = getattr(output, "_fields", None)
    if fields:
        return all(field.startswith("aux_logits") for field in fields[1:])
    return any(getattr(layer, "aux_logits", False) is True for layer in model.modules())


def set_eval_flip(model: nn.Module, on: bool) -> None:
    """Choose whether the model, in evaluation mode, averages its logits for each image and its mirror image.

    This is a forward hook rather than a wrapping module. The weights therefore keep their names, and the moving
    average, an export and a loaded model all behave alike.
    """
    # A user's model may still have the hook from an earlier run in this process.
    for hook_id, hook in list(model._forward_hooks.items()):
        if hook is _average_with_mirror:
            del model._forward_hooks[hook_id]
    if on:
        model.register_forward_hook(_average_with_mirror)


def _average_with_mirror(model: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
    if model.training:
        return output
    logits, _ = logits_of(output)
    mirrored = inputs[0].flip(3)  # images are [batch, channels, height, width]
    mirrored_logits, _ = logits_of(model.forward(mirrored))  # `model(...)` would run this hook again
    return (logits + mirrored_logits) / 2
