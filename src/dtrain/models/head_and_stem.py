"""A model's first and last layers."""

from torch import Tensor, nn


def stem_of(model: nn.Module) -> tuple[str, nn.Conv2d] | None:
    return next(((name, m) for name, m in model.named_modules() if isinstance(m, nn.Conv2d)), None)


def fit_channels(weight: Tensor, channels: int) -> Tensor:
    """A stem's weight for another number of channels, with the same response to a grey image."""
    old = weight.shape[1]
    if channels == 1:
        return weight.sum(1, keepdim=True)
    return weight.repeat(1, -(-channels // old), 1, 1)[:, :channels] * (old / channels)


def adapt_stem(model: nn.Module, channels: int) -> None:
    if (found := stem_of(model)) and (stem := found[1]).in_channels != channels:
        stem.weight, stem.in_channels = nn.Parameter(fit_channels(stem.weight.detach(), channels)), channels


def head_names(model: nn.Module, outputs: int) -> set[str]:
    """The parameters of the last layer, and of auxiliary heads' last layers."""
    layers = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    fitting = [(name, m) for name, m in layers if nn.parameter.is_lazy(m.weight) or len(m.weight) == outputs]
    heads = fitting[-1:] + [
        (n, m) for n, m in fitting if isinstance(m, nn.Linear) and n.lower().startswith(("aux", "head"))
    ]
    return {name for prefix, module in heads for name, _ in module.named_parameters(prefix)}
