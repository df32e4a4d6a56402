"""What a user's loss and train step hold beside the model, such as ArcFace's class centres or a learnt temperature."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.runtime.traceless import without_trace
from dtrain.tasks.base import Loss


@dataclass(frozen=True)
class OwnLoss:
    """The user's loss, as a mean over the samples."""

    function: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(outputs, targets).mean()


class OwnModules:
    """The loss and the train step, where they are modules or methods of modules. It moves them to the device.

    Their state is what training changes. Constants, such as class weights or a frozen teacher, are not stored, so
    another value of one shows as another behaviour, and is not overwritten by the checkpoint's.

    Args:
        loss: The run's loss.
        train_step: The user's step, if any.
        device: This rank's.
        are_trained: False leaves `modules` empty.
    """

    def __init__(self, loss: Loss, train_step: Any, device: torch.device, are_trained: bool = True) -> None:
        parts = {"loss": loss.function if isinstance(loss, OwnLoss) else None, "train_step": train_step}
        owners = {name: part.__self__ if inspect.ismethod(part) else part for name, part in parts.items()}
        self._holders = [one for one in owners.values() if hasattr(one, "__dict__") and not inspect.isclass(one)]
        modules = {name: owner for name, owner in owners.items() if isinstance(owner, nn.Module) and are_trained}
        self.modules = nn.ModuleDict(modules).to(device)
        self.are_trained = are_trained
        self._unchanged = {
            name: value.to("cpu", copy=True)
            for name, value in self.modules.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and not value.requires_grad and not nn.parameter.is_lazy(value)
        }

    def trainable(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """By name, the trainable parameters that are not also the model's."""
        of_model = set(model.parameters())
        named = self.modules.named_parameters(prefix="own")
        return {name: parameter for name, parameter in named if parameter.requires_grad and parameter not in of_model}

    def without_trace(self, for_backward: bool = False) -> AbstractContextManager[None]:
        """Undoes what a trial or a validation does to the loss and the step."""
        return without_trace(*self._holders, for_backward=for_backward)

    def state_dict(self) -> dict[str, Any]:
        state = self.modules.state_dict()
        self._unchanged = {name: old for name, old in self._unchanged.items() if torch.equal(state[name].cpu(), old)}
        return {name: value for name, value in state.items() if name not in self._unchanged}

    def fits(self, state: Mapping[str, Any]) -> bool:
        """Whether `state` is of modules with this structure."""
        own = self.modules.state_dict(keep_vars=True)
        tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
        trainable = {name for name, value in tensors.items() if value.requires_grad}
        shaped = [name for name in state if name in tensors and not nn.parameter.is_lazy(own[name])]
        return trainable <= state.keys() <= own.keys() and all(own[name].shape == state[name].shape for name in shaped)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.modules.load_state_dict(state, strict=False)
        self._unchanged = {name: value for name, value in self._unchanged.items() if name not in state}


def prepare_for_evaluation(loss: Loss, name: str, header: Mapping[str, Any] | None, device: torch.device) -> None:
    """Give the loss called `name` what it has learnt in the run of `header`, if it is that run's loss."""
    own = OwnModules(loss, None, device)
    own.modules.eval()
    if header and header.get("config", {}).get("loss") == name:
        own.load_state_dict(header.get("own_modules", {}))
