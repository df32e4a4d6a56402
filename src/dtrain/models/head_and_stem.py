"""The two ends of a model, which depend on the data: its first layer, and its head with what that returns.

The *stem* is the first convolution, which depends on the images' channels. The *head* is the last layer, which
depends on the number of classes. Both are found by inspecting the modules, so any model will do. `logits_of` reads
what the head returns, `check_model` tries it, and `set_eval_flip` averages it with that for the mirror image.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.errors import UserError

# Models with several heads name the others so: GoogLeNet's `aux1.fc2`, Inception's `AuxLogits.fc`, DeiT's `head_dist`.
# In transformers, the two of a distilled DeiT or LeViT are `cls_classifier` or `classifier`, and a later one.
_HEAD_PREFIXES = ("aux", "head", "transformers_model.cls_classifier", "transformers_model.classifier")


def stem_of(model: nn.Module) -> tuple[str, nn.Conv2d] | None:
    """The name and module of the model's first 2-D convolution, or None if it has none."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d):
            return name, module
    return None


def fit_channels(weight: Tensor, channels: int) -> Tensor:
    """Convert a stem's weight to another number of input channels.

    For one channel the filters are summed over their channels. Otherwise they are repeated and scaled down, as
    timm does. Either way the response to a grey image stays about the same, which suits the layers that follow.

    Args:
        weight: [filters, old channels, height, width].
        channels: The number of channels that the images have.

    Returns:
        A weight shaped [filters, channels, height, width].
    """
    if channels == 1:
        return weight.sum(dim=1, keepdim=True)
    old_channels = weight.shape[1]
    copies = math.ceil(channels / old_channels)
    repeated = weight.repeat(1, copies, 1, 1)[:, :channels]
    return repeated * (old_channels / channels)


def adapt_stem(model: nn.Module, channels: int) -> None:
    """Change the model's first convolution, in place, to take images with `channels` channels."""
    found = stem_of(model)
    if found is None:
        return
    _, stem = found
    if stem.in_channels != channels:
        stem.weight = nn.Parameter(fit_channels(stem.weight.detach(), channels))
        stem.in_channels = channels


def head_names(model: nn.Module, outputs: int) -> set[str]:
    """The names of the head's parameters: `{"fc.weight", "fc.bias"}` for a ResNet.

    The head is the last linear or convolutional layer that has `outputs` outputs. The last layers of auxiliary
    heads count too.
    """
    candidates = [(name, module) for name, module in model.named_modules() if _could_be_head(module, outputs)]
    heads = candidates[-1:]
    for name, module in candidates:
        if isinstance(module, nn.Linear) and name.lower().startswith(_HEAD_PREFIXES):
            heads.append((name, module))

    names: set[str] = set()
    for name, module in heads:
        names.update(parameter_name for parameter_name, _ in module.named_parameters(prefix=name))
    return names


def zero_parameters(model: nn.Module, names: set[str]) -> None:
    """Set those parameters to zero, except for a lazy layer's, which have no values yet."""
    for name in names:
        parameter = model.get_parameter(name)
        if not nn.parameter.is_lazy(parameter):
            nn.init.zeros_(parameter)


def reorder_outputs(model: nn.Module, head: set[str], order: list[int]) -> None:
    """Make the head's output `n` what its output `order[n]` was."""
    for name in head:
        parameter = model.get_parameter(name)
        parameter.data.copy_(parameter.data[order])


def _could_be_head(module: nn.Module, outputs: int) -> bool:
    if not isinstance(module, nn.Linear | nn.Conv2d):
        return False
    # A lazy layer's weight has no shape before the first forward pass.
    return nn.parameter.is_lazy(module.weight) or len(module.weight) == outputs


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
            f"{num_outputs} classes. Give the head that many outputs. Only if the data lacks some of the head's "
            "classes, set --num-classes."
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
