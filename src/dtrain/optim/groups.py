"""Sorting a model's parameters into an optimizer's groups, by learning rate and by weight decay.

Throughout, `head` holds the names of the last layer's parameters, and the *backbone* is all the others.
"""

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from dtrain.config import OptimConfig
from dtrain.errors import UserError, require
from dtrain.optim.backbone_rate import automatic_scale

# A transformer's learned positions and tokens: `pos_embed`, `encoder.pos_embedding`, `cls_token`, and Swin's
# `relative_position_bias_table`.
_EMBEDDING = re.compile(r"(pos_embed|pos_embedding|_token|position_bias_table)$")
_EMBEDDING_OF_TRANSFORMERS = re.compile(r"transformers_model\..*(position_embeddings?|_tokens)(\.weight)?$")
# A name up to its first index, which is its block: `layer2.0.` in `layer2.0.conv1.weight`, `layers.layer_3.` in
# `layers.layer_3.mlp.0.bias`, and `4.` in a plain Sequential's `4.weight`.
_NUMBERED_BLOCK = re.compile(r".*?[._]\d+\.|\d+\.")
# transformers numbers the stages of a ResNet or a Swin, and then the blocks in each.
_BLOCK_OF_A_STAGE = re.compile(r"transformers_model\.\D*\d+\.(layers|blocks)\.\d+\.")


def parameter_groups(model: nn.Module, config: OptimConfig, head: set[str]) -> list[dict[str, Any]]:
    """Group the trainable parameters that share a learning rate and a weight decay.

    A checkpoint stores the optimizer's state by position, so the order of the groups and of their parameters is
    part of its format.

    Returns:
        Groups for a torch optimizer. Each has `params` and `lr_scale`, the factor by which the trainer multiplies
        the learning rate. A group that is exempt from weight decay also has a `weight_decay` of 0.
    """
    depths = _layer_depths(model) if config.layer_decay < 1 else {}
    deepest = max(depths.values(), default=0)
    backbone_scale = config.backbone_lr_scale
    if backbone_scale == "auto":
        backbone_scale = automatic_scale(model, hidden_weights(model, head))

    by_treatment: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        lr_scale: float = 1
        if name not in head:
            layers_from_last = deepest - depths.get(name, deepest)
            lr_scale = backbone_scale * config.layer_decay**layers_from_last
        if _is_bias_outside_a_norm(model, name):
            decays = config.decay_biases
        else:
            decays = config.decay_norms or not _is_norm_or_embedding(name, parameter, head)
        by_treatment.setdefault((lr_scale, decays), []).append(parameter)
    if not by_treatment:
        raise UserError("The model has no parameters to train. Check --model and --freeze-backbone.")

    groups = []
    for (lr_scale, decays), parameters in by_treatment.items():
        group: dict[str, Any] = {"params": parameters, "lr_scale": lr_scale}
        if not decays:
            group["weight_decay"] = 0.0
        groups.append(group)
    return groups


def groups_beside_the_model(parameters: Collection[nn.Parameter]) -> list[dict[str, Any]]:
    """Those of a loss or a train step learn at the head's rate. A scale or a vector has no weight decay."""
    matrices = [parameter for parameter in parameters if parameter.squeeze().ndim > 1]
    others = [parameter for parameter in parameters if parameter.squeeze().ndim <= 1]
    groups = [{"params": matrices, "lr_scale": 1}, {"params": others, "lr_scale": 1, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def hidden_weights(model: nn.Module, head: set[str]) -> list[nn.Parameter]:
    """The weight matrices and convolution kernels of the backbone, which are what Muon updates."""
    return [
        parameter
        for name, parameter in model.named_parameters()
        if name not in head and not _is_norm_or_embedding(name, parameter, head)
    ]


def _is_bias_outside_a_norm(model: nn.Module, name: str) -> bool:
    """Whether `--decay-biases` governs the parameter. A norm's bias follows `--decay-norms`, as in torchvision."""
    layer = model.get_submodule(name.rpartition(".")[0])
    return name.endswith("bias") and "Norm" not in type(layer).__name__


def _is_norm_or_embedding(name: str, parameter: nn.Parameter, head: set[str]) -> bool:
    """Any vector outside the head counts as a norm's, which covers layer scales and users' own norms too."""
    is_vector = parameter.squeeze().ndim <= 1
    if is_vector and name not in head:
        return True
    return bool(_EMBEDDING.search(name) or _EMBEDDING_OF_TRANSFORMERS.match(name))


def _layer_depths(model: nn.Module) -> dict[str, int]:
    """Number each parameter's layer for `--layer-decay`, from 0 at the input.

    A timm model says what its layers are. In any other, each numbered block is a layer, what comes before the
    blocks is one more, and so is the rest.
    """
    group_matcher = getattr(model, "group_matcher", None)
    if group_matcher:
        timm_models = require("timm.models", "--layer-decay")
        return timm_models.group_parameters(model, group_matcher(coarse=False), reverse=True)

    depth_of_layer: dict[str, int] = {}
    depths = {}
    past_stem = False
    for name, _ in model.named_parameters():
        block = _BLOCK_OF_A_STAGE.match(name) or _NUMBERED_BLOCK.match(name)
        if block:
            layer = block.group()
            past_stem = True
        elif past_stem:
            layer = "head"
        else:
            layer = "stem"
        if layer not in depth_of_layer:
            depth_of_layer[layer] = len(depth_of_layer)
        depths[name] = depth_of_layer[layer]
    return depths
