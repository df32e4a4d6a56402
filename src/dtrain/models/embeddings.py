"""A model's *embedding* of an image: the vector that its head takes in."""

from torch import Tensor, nn

from dtrain.errors import UserError
from dtrain.models.head_inputs import HeadInputs


class Embedder(nn.Module):
    """Runs `model`, and returns the input of its head in place of the output: float32 [batch, features]."""

    def __init__(self, model: nn.Module, outputs: int) -> None:
        super().__init__()
        self.model = model
        self._outputs = outputs

    def forward(self, images: Tensor) -> Tensor:
        with HeadInputs(self.model, self._outputs) as inputs:
            self.model(images)
        if not inputs.heads:
            raise UserError("--embeddings: this model does not end in a linear or convolutional layer that it calls.")
        return inputs.take()
