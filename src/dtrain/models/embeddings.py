"""A model's *embedding* of an image: the vector that its head takes in."""

from typing import Any

import torch
from torch import Tensor, nn

from dtrain.errors import UserError
from dtrain.models.head_and_stem import head_names


class Embedder(nn.Module):
    """Runs `model`, and returns the input of its head in place of the output: float32 [batch, features].

    The head is watched with a hook, so any model will do. If it sees a map or a sequence of features, they are
    averaged over the positions. Under `--eval-flip` it runs twice, and the two embeddings are averaged as the logits
    are. The inputs of two heads, such as those of a distilled DeiT, are put side by side.
    """

    def __init__(self, model: nn.Module, outputs: int) -> None:
        super().__init__()
        self.model = model
        self._inputs: dict[nn.Module, list[Tensor]] = {}
        for name in {name.rpartition(".")[0] for name in head_names(model, outputs)}:
            model.get_submodule(name).register_forward_pre_hook(self._record)

    def forward(self, images: Tensor) -> Tensor:
        self._inputs.clear()
        self.model(images)
        if not self._inputs:
            raise UserError("--embeddings: this model does not end in a linear or convolutional layer that it calls.")
        return torch.cat([torch.stack(inputs).mean(dim=0) for inputs in self._inputs.values()], dim=1)

    def _record(self, head: nn.Module, inputs: tuple[Any, ...]) -> None:
        features = inputs[0].float()
        if isinstance(head, nn.Conv2d):
            features = features.movedim(1, -1)
        by_position = features.reshape(len(features), -1, features.shape[-1])
        self._inputs.setdefault(head, []).append(by_position.mean(dim=1))
