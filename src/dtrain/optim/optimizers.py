"""Building the optimizer that `--optimizer` names."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dtrain.config import OptimConfig
from dtrain.errors import UserError, did_you_mean
from dtrain.optim import from_timm
from dtrain.optim.groups import groups_beside_the_model, hidden_weights, parameter_groups
from dtrain.optim.lamb import Lamb
from dtrain.optim.muon import Muon
from dtrain.runtime import user_code

NAMES = ("sgd", "adamw", "lamb", "muon")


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
    config: OptimConfig,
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
    if config.optimizer == "muon":
        return Muon(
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
