"""Parameter groups and optimizers."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dtrain.config import OptimConfig
from dtrain.errors import UserError, did_you_mean, require
from dtrain.optim.muon import Muon
from dtrain.runtime import user_code

NAMES = ("sgd", "adamw", "lamb", "muon")
_EMBEDDING = re.compile(r"(pos_embed|pos_embedding|_token|position_bias_table)$")


def parameter_groups(model: nn.Module, config: OptimConfig, head: set[str]) -> list[dict[str, Any]]:
    """Each group has an `lr_scale`, and a `weight_decay` of 0 if it is exempt."""
    depths = _depths(model) if config.layer_decay < 1 else {}
    deepest = max(depths.values(), default=0)
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        is_bias = name.endswith("bias") and "Norm" not in type(owner).__name__
        decays = (
            config.decay_biases if is_bias else config.decay_norms or not _is_norm_or_embedding(name, parameter, head)
        )
        scale = (
            1
            if name in head
            else config.backbone_lr_scale * config.layer_decay ** (deepest - depths.get(name, deepest))
        )
        groups.setdefault((scale, decays), []).append(parameter)
    if not groups:
        raise UserError("The model has no parameters to train. Check --model and --freeze-backbone.")
    return [
        {"params": parameters, "lr_scale": scale} | ({} if decays else {"weight_decay": 0.0})
        for (scale, decays), parameters in groups.items()
    ]


def _is_norm_or_embedding(name: str, parameter: nn.Parameter, head: set[str]) -> bool:
    """Any vector outside the head counts as a norm's."""
    return (parameter.squeeze().ndim <= 1 and name not in head) or bool(_EMBEDDING.search(name))


def _depths(model: nn.Module) -> dict[str, int]:
    """Each parameter's layer: timm's own numbering, or else the stem, each numbered block, and the rest."""
    if matcher := getattr(model, "group_matcher", None):
        return require("timm.models", "--layer-decay").group_parameters(model, matcher(coarse=False), reverse=True)
    blocks: dict[str, int] = {}
    depths = {}
    for name, _ in model.named_parameters():
        numbered = re.match(r".*?[._]\d+\.|\d+\.", name)
        block = numbered[0] if numbered else "head" if blocks.keys() - {"stem"} else "stem"
        depths[name] = blocks.setdefault(block, len(blocks))
    return depths


def build_optimizer(
    model: nn.Module, config: OptimConfig, lr: float, head: set[str], given: Optimizer | Callable[..., Any] | None
) -> Optimizer:
    if isinstance(given, Optimizer):
        return given
    groups = parameter_groups(model, config, head)
    if given is not None or config.optimizer not in NAMES:
        make = given or user_code.load(config.optimizer, "--optimizer")
        accepted = user_code.parameters(make)
        optimizer = make(model if accepted[:1] == ["model"] else groups, **({"lr": lr} if "lr" in accepted else {}))
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"--optimizer {config.optimizer} must return a torch optimizer.")
        return optimizer
    if config.optimizer == "lamb":
        return require("timm.optim", "--optimizer lamb").Lamb(
            groups, lr, betas=config.betas, weight_decay=config.weight_decay
        )
    if config.optimizer == "muon":
        named = model.named_parameters()
        hidden = [p for name, p in named if name not in head and not _is_norm_or_embedding(name, p, head)]
        return Muon(groups, hidden, lr, config.momentum, config.betas, config.weight_decay)
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr, config.betas, weight_decay=config.weight_decay, fused=True)
    sgd = torch.optim.SGD(
        groups, lr, config.momentum, weight_decay=config.weight_decay, nesterov=config.nesterov, fused=True
    )
    for parameter in (p for group in groups for p in group["params"] if config.momentum):
        # The fused kernel leaves its own new buffers uninitialised if the first step is skipped.
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def check_name(name: str) -> None:
    if name not in NAMES and not user_code.split_reference(name):
        raise UserError(
            f"--optimizer {name} is unknown.{did_you_mean(name.lower(), NAMES)} "
            f"It takes {', '.join(NAMES)} or file.py:function."
        )
