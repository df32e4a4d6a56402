"""The two ends of a model, which are the parts that depend on the data.

The *stem* is the first convolution, which depends on the images' channels. The *head* is the last layer, which
depends on the number of classes. Both are found by inspecting the modules, so any model will do.
"""

import math

from torch import Tensor, nn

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
