"""How a model is set up to run: its training mode, its device and its memory layout."""

import torch
from torch import nn

from dtrain.config import ModelConfig

BatchNorm = nn.modules.batchnorm._BatchNorm  # the base class of BatchNorm1d, 2d and 3d, and of SyncBatchNorm


def set_training(model: nn.Module, config: ModelConfig) -> None:
    """Put the model in training mode, except for the batch norms that are to keep their statistics.

    Running statistics are buffers, not parameters, so `requires_grad=False` does not stop them from changing.
    Only evaluation mode does. After a probe all are kept: the head was fitted to the features that they give, and
    a few samples on each rank would give others.
    """
    model.train()
    for module in model.modules():
        if isinstance(module, BatchNorm):
            is_frozen = config.is_partly_frozen and not any(one.requires_grad for one in module.parameters())
            if is_frozen or config.probe:
                module.eval()


def uses_batch_statistics(model: nn.Module) -> bool:
    """Whether some layer normalises over this rank's samples alone, and so needs at least two of them.

    `SyncBatchNorm` does not count, because it takes its statistics over the samples of all ranks.
    """
    for module in model.modules():
        if isinstance(module, BatchNorm) and module.training and not isinstance(module, nn.SyncBatchNorm):
            return True
    return False


def communicates_in_forward(model: nn.Module) -> bool:
    """Whether each of the model's forward passes is a collective, so that all ranks must make equally many."""
    return any(isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in model.modules())


def to_device(model: nn.Module, device: torch.device) -> None:
    """Move the model to `device`, with its convolutions in the channels-last layout that the batches have."""
    model.to(device)
    # `model.to(memory_format=...)` would be shorter, but it refuses a model that has a 5-D weight.
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
