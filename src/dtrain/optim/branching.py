"""Carrying an optimizer's state into a branch, whose parameter groups may differ from its parent's."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer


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
