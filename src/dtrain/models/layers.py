"""Finding and changing parts of any model: its stem, its head, its residual branches, its outputs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import StochasticDepth, stochastic_depth

from dtrain.errors import UserError

BatchNorm = nn.modules.batchnorm._BatchNorm


def logits_of(output: Any) -> tuple[Tensor, list[Tensor]]:
    """The main output, and those of auxiliary heads."""
    if isinstance(output, Tensor):
        return output, []
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"], []
    if isinstance(output, tuple | list) and output and isinstance(main := output[0], Tensor):
        return main, [other for other in output[1:] if isinstance(other, Tensor) and other.shape == main.shape]
    raise UserError(f"The model returns {type(output).__name__}. It must return logits, [batch, classes].")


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


def add_drop_path(model: nn.Module, rate: float) -> None:
    """Stochastic depth that rises from 0 at the first residual branch to `rate` at the last."""
    kinds = StochasticDepth | BasicBlock | Bottleneck
    blocks = [module for module in model.modules() if isinstance(module, kinds)]
    if not blocks:
        raise UserError("--drop-path: this model has no residual branches that dtrain knows. Try its timm/ version.")
    for depth, block in enumerate(blocks):
        chance = rate * depth / max(1, len(blocks) - 1)
        if isinstance(block, StochasticDepth):
            block.p = chance
        else:
            getattr(block, "bn3", block.bn2).register_forward_hook(partial(_drop, chance))


def _drop(chance: float, module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return stochastic_depth(output, chance, "row", module.training)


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


def set_training(model: nn.Module, frozen_backbone: bool) -> None:
    model.train()
    for module in model.modules() if frozen_backbone else ():
        if isinstance(module, BatchNorm):  # it would keep learning its statistics
            module.eval()


def uses_batch_statistics(model: nn.Module) -> bool:
    return any(
        isinstance(m, BatchNorm) and m.training and not isinstance(m, torch.nn.SyncBatchNorm) for m in model.modules()
    )


def to_device(model: nn.Module, device: torch.device) -> None:
    model.to(device)
    for parameter in model.parameters():  # Module.to(memory_format=) refuses a model with a 5-D weight
        if not nn.parameter.is_lazy(parameter) and parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
