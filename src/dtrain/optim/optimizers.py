"""Building the optimizer that `--optimizer` names, with its parameter groups.

Throughout, `head` holds the names of the last layer's parameters, and the *backbone* is all the others.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dtrain.config import Config, OptimConfig
from dtrain.errors import UserError, did_you_mean
from dtrain.optim import from_timm
from dtrain.optim.backbone_rate import automatic_scale
from dtrain.optim.lamb import Lamb
from dtrain.optim.muon import Muon, NormalizedMuon
from dtrain.runtime import user_code

_MUONS = {"muon": Muon, "normalized-muon": NormalizedMuon}
NAMES = ("sgd", "adamw", "lamb", *_MUONS)

# A transformer's learned positions and tokens: `pos_embed`, `encoder.pos_embedding`, `cls_token`, and Swin's
# `relative_position_bias_table`.
_EMBEDDING = re.compile(r"(pos_embed|pos_embedding|_token|position_bias_table)$")
_EMBEDDING_OF_TRANSFORMERS = re.compile(r"transformers_model\..*(position_embeddings?|_tokens)(\.weight)?$")
# A name up to its first index, which is its block: `layer2.0.` in `layer2.0.conv1.weight`, `layers.layer_3.` in
# `layers.layer_3.mlp.0.bias`, and `4.` in a plain Sequential's `4.weight`.
_NUMBERED_BLOCK = re.compile(r".*?[._]\d+\.|\d+\.")
# transformers numbers the stages of a ResNet or a Swin, and then the blocks in each.
_BLOCK_OF_A_STAGE = re.compile(r"transformers_model\.\D*\d+\.(layers|blocks)\.\d+\.")


def check_name(name: str) -> None:
    """Refuse an `--optimizer` that is neither built in, nor timm's, nor a function in a file."""
    if _is_timms(name):
        from_timm.check_name(name)
    elif name not in NAMES and not user_code.split_reference(name):
        raise UserError(
            f"--optimizer {name} is unknown.{did_you_mean(name.lower(), NAMES)} "
            f"It takes {', '.join(NAMES)}, timm/NAME or file.py:function."
        )


def _is_timms(name: str) -> bool:
    return name.startswith(from_timm.PREFIX) and not user_code.split_reference(name)


def build_optimizer(
    model: nn.Module,
    config: Config,
    lr: float,
    head: set[str],
    given: Optimizer | Callable[..., Any] | None,
    others: Collection[nn.Parameter] = (),
) -> Optimizer:
    """Make the optimizer of the model's trainable parameters.

    Each built-in one can skip a non-finite step on the device, so that the host need not wait to learn whether the
    gradients were finite. For SGD and AdamW, that takes torch's fused versions.

    Args:
        model: The bare model, on its device.
        config: The optimizer's name and hyperparameters.
        lr: The peak learning rate. The trainer sets each group's own rate before every step.
        head: The names of the last layer's parameters.
        given: What a user passed to `dtrain.train`, if anything: an optimizer, which is used as it is, or a
            function that returns one.
        others: The trainable parameters of the user's loss and train step.
    """
    if isinstance(given, Optimizer):
        if _left_out(given, others):
            raise UserError(
                "Your loss or train step has trainable parameters that optimizer= does not hold. Add them to it, or "
                "freeze them with requires_grad_(False)."
            )
        return given
    groups = parameter_groups(model, config, head) + groups_beside_the_model(others)

    if given is None and _is_timms(config.optimizer):
        return from_timm.build(groups, config, lr)
    if given is not None or config.optimizer not in NAMES:
        factory = given or user_code.load(config.optimizer, "--optimizer")
        optimizer = _call_users_factory(factory, model, groups, lr)
        if not isinstance(optimizer, Optimizer):
            raise UserError(f"--optimizer {config.optimizer} must return a torch optimizer.")
        for group in groups_beside_the_model(_left_out(optimizer, others)):  # a function of the model cannot see them
            optimizer.add_param_group(group)
        return optimizer
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=lr, betas=config.betas, weight_decay=config.weight_decay, fused=True)
    if config.optimizer == "lamb":
        return Lamb(groups, lr=lr, betas=config.betas, weight_decay=config.weight_decay)
    if config.optimizer in _MUONS:
        return _MUONS[config.optimizer](
            groups,
            hidden=hidden_weights(model, head),
            lr=lr,
            momentum=config.momentum,
            betas=config.betas,
            weight_decay=config.weight_decay,
        )
    return _sgd(groups, config, lr)


def _left_out(optimizer: Optimizer, parameters: Collection[nn.Parameter]) -> list[nn.Parameter]:
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return [parameter for parameter in parameters if parameter not in held]


def _call_users_factory(factory: Callable[..., Any], model: nn.Module, groups: list[dict[str, Any]], lr: float) -> Any:
    """Pass the model if the first parameter is named `model`, otherwise the groups; and `lr` if it is a parameter."""
    parameter_names = user_code.parameters(factory)
    keywords = {}
    if "lr" in parameter_names:
        keywords["lr"] = lr
    if parameter_names and parameter_names[0] == "model":
        return factory(model, **keywords)
    return factory(groups, **keywords)


def _sgd(groups: list[dict[str, Any]], config: OptimConfig, lr: float) -> Optimizer:
    sgd = torch.optim.SGD(
        groups,
        lr=lr,
        momentum=config.momentum,
        weight_decay=config.weight_decay,
        nesterov=config.nesterov,
        fused=True,
    )
    if config.momentum:
        # With its buffers made already, even the first step can be skipped on the device (see `skipping.py`).
        for group in groups:
            for parameter in group["params"]:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def parameter_groups(model: nn.Module, config: Config, head: set[str]) -> list[dict[str, Any]]:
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
        backbone_scale = automatic_scale(model, hidden_weights(model, head), bool(config.probe))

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
        from timm.models import group_parameters

        return group_parameters(model, group_matcher(coarse=False), reverse=True)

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


def state_bytes(parameters: Iterable[nn.Parameter], model: nn.Module, config: OptimConfig, head: set[str]) -> int:
    """The size of the optimizer's state for `parameters`, which may be on the meta device.

    timm's optimizers and the user's are taken to keep two moments, as Adam does.
    """
    with_momentum_alone = set(hidden_weights(model, head)) if config.optimizer in _MUONS else set()

    def moments(parameter: nn.Parameter) -> int:
        if config.optimizer == "sgd":
            return 1 if config.momentum else 0
        return 1 if parameter in with_momentum_alone else 2

    return sum(moments(parameter) * parameter.nbytes for parameter in parameters if parameter.requires_grad)


def named_rates(
    optimizer: Optimizer, rates: list[float], named: Mapping[str, nn.Parameter], head: set[str]
) -> dict[str, float]:
    """Each distinct one of the groups' `rates`, under a name for what learns at it.

    That is `head`, and `backbone` if there is just one other rate. Otherwise it is the part of the model that holds
    all those parameters, such as `blocks.3`, or the first of them.
    """
    names = {parameter: name for name, parameter in named.items()}
    learners: dict[float, list[str]] = {}
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        learners.setdefault(rate, []).extend(names.get(parameter, "other") for parameter in group["params"])

    by_name: dict[str, float] = {}
    for rate, own_names in learners.items():
        if head.intersection(own_names):
            name = "head"
        elif len(learners) == 2:
            name = "backbone"
        else:
            name = _common_module(own_names)
        if own_names:
            by_name[name if name and name not in by_name else own_names[0]] = rate
    return by_name


def _common_module(names: list[str]) -> str:
    """`blocks.3` for `blocks.3.norm.weight` and `blocks.3.mlp.bias`."""
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def parameter_names(named: Mapping[str, nn.Parameter], optimizer: Optimizer) -> list[str]:
    """The name of each parameter, in the order in which the optimizer's state numbers them."""
    names = {parameter: name for name, parameter in named.items()}
    return [names.get(parameter, "") for group in optimizer.param_groups for parameter in group["params"]]


def carry_over(optimizer: Optimizer, names: list[str], old_state: dict[str, Any], old_names: list[str]) -> None:
    """Take each parameter's moments from `old_state`, by name. The hyperparameters stay the optimizer's own."""
    moments = {old_names[number]: value for number, value in old_state["state"].items()}
    state = optimizer.state_dict()
    state["state"] |= {number: moments[name] for number, name in enumerate(names) if name and name in moments}
    old_group = old_state["param_groups"][0]
    if "step" in old_group:  # LAMB counts its steps in the group
        for group in state["param_groups"]:
            group["step"] = old_group["step"]
    optimizer.load_state_dict(state)
