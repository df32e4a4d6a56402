"""Watching what a model's head takes in, which is the model's *features* or *embedding* of an image."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from dtrain.models.head_and_stem import head_names


class HeadInputs:
    """Hooks on the head, so any model will do. As a context manager, it removes them again.

    If the head sees a map or a sequence of features, they are averaged over the positions. Under `--eval-flip` it runs
    twice, and the two are averaged as the logits are. The inputs of two heads, such as those of a distilled DeiT, are
    put side by side.

    Attributes:
        heads: Those that have run since the last `take`, each with its inputs.
    """

    def __init__(self, model: nn.Module, outputs: int) -> None:
        self.heads: dict[nn.Module, list[Tensor]] = {}
        layers = {name.rpartition(".")[0] for name in head_names(model, outputs)}
        self._hooks = [model.get_submodule(name).register_forward_pre_hook(self._record) for name in layers]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def take(self) -> Tensor:
        """The features of the latest forward pass: float32 [batch, features]."""
        heads, self.heads = self.heads, {}
        return torch.cat([torch.stack(inputs).mean(dim=0) for inputs in heads.values()], dim=1)

    def _record(self, head: nn.Module, inputs: tuple[Any, ...]) -> None:
        features = inputs[0].float()
        if isinstance(head, nn.Conv2d):
            features = features.movedim(1, -1)
        by_position = features.reshape(len(features), -1, features.shape[-1])
        self.heads.setdefault(head, []).append(by_position.mean(dim=1))
