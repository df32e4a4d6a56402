"""Stochastic depth (`--drop-path`): in training, each sample skips residual branches at random."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import StochasticDepth, stochastic_depth

from dtrain.errors import UserError


def add_drop_path(model: nn.Module, rate: float) -> None:
    """Make the probability of dropping a branch rise evenly, from 0 at the first to `rate` at the last.

    Many torchvision models end each branch with a `StochasticDepth` layer, whose probability is set here. ResNets
    have none, so a hook on the branch's last batch norm does the dropping, and the weights keep their names.
    """
    remove_drop_path(model)
    blocks = [module for module in model.modules() if isinstance(module, StochasticDepth | BasicBlock | Bottleneck)]
    if not blocks:
        raise UserError("--drop-path: this model has no residual branches that dtrain knows. Try its timm/ version.")
    for depth, block in enumerate(blocks):
        probability = rate * depth / max(1, len(blocks) - 1)
        if isinstance(block, StochasticDepth):
            block.p = probability
        else:
            last_norm = getattr(block, "bn3", block.bn2)  # a Bottleneck has three, a BasicBlock two
            last_norm.register_forward_hook(partial(_drop_branch, probability))


def remove_drop_path(model: nn.Module) -> None:
    """Take off the hooks of `add_drop_path`. A user's model may still have them from an earlier run in this process."""
    for module in model.modules():
        for hook_id, hook in list(module._forward_hooks.items()):
            if isinstance(hook, partial) and hook.func is _drop_branch:
                del module._forward_hooks[hook_id]


def _drop_branch(probability: float, module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    """A forward hook that zeroes the output of some samples, and scales up the others' to keep the mean."""
    return stochastic_depth(output, probability, mode="row", training=module.training)
