"""A model's training mode and device."""

import torch
from torch import nn

BatchNorm = nn.modules.batchnorm._BatchNorm


def set_training(model: nn.Module, frozen_backbone: bool) -> None:
    model.train()
    for module in model.modules() if frozen_backbone else ():
        if isinstance(module, BatchNorm):  # it would keep learning its statistics
            module.eval()


def uses_batch_statistics(model: nn.Module) -> bool:
    return any(
        isinstance(m, BatchNorm) and m.training and not isinstance(m, torch.nn.SyncBatchNorm) for m in model.modules()
    )


def to_device(model: nn.Module, device: torch.device) -> None:
    model.to(device)
    for parameter in model.parameters():  # Module.to(memory_format=) refuses a model with a 5-D weight
        if not nn.parameter.is_lazy(parameter) and parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
