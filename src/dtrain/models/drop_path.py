"""Stochastic depth."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import StochasticDepth, stochastic_depth

from dtrain.errors import UserError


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
