"""Skipping a non-finite step on the device.

`if gradients_are_finite: optimizer.step()` reads a tensor, so the host waits for the GPU in every step, and the GPU
then idles while the host launches the next kernels. The optimizers here always run. They multiply every change by
`keep`, a tensor that is 1 for a good step and 0 for a bad one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer


class SkippingOptimizer(Optimizer):
    """Like torch's fused optimizers, it changes nothing in a step for which `found_inf` has been set to 1."""

    found_inf: Tensor | None = None  # a float32 scalar on the parameters' device

    def keep(self, device: torch.device) -> Tensor:
        if self.found_inf is None:
            return torch.ones((), device=device)
        return 1 - self.found_inf


def step_if_finite(optimizer: Optimizer, is_finite: Tensor) -> None:
    """Take a step, unless the boolean scalar `is_finite` is false. timm's and users' optimizers wait for that."""
    if _skips_on_device(optimizer):
        optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif is_finite:
        optimizer.step()


def _skips_on_device(optimizer: Optimizer) -> bool:
    if optimizer.defaults.get("momentum") and isinstance(optimizer, torch.optim.SGD) and not optimizer.state:
        return False  # if the fused kernel skips its first step, it leaves its new momentum buffers uninitialised
    return isinstance(optimizer, SkippingOptimizer) or bool(optimizer.defaults.get("fused"))


def kept_gradients(parameters: Sequence[Tensor], keep: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Copies of the parameters' gradients, which are all zeros if `keep` is 0.

    Returns:
        One flat tensor, and a view of it for each parameter. One kernel can therefore work on all of them.
    """
    sizes = [parameter.numel() for parameter in parameters]
    dtype = torch.promote_types(parameters[0].dtype, torch.float32)
    flat = parameters[0].new_empty(sum(sizes), dtype=dtype)
    views = [_laid_out_like(parameter, part) for parameter, part in zip(parameters, flat.split(sizes), strict=True)]
    torch._foreach_copy_(views, [parameter.grad for parameter in parameters])  # type: ignore[misc]
    flat.nan_to_num_(0, 0, 0).mul_(keep)  # multiplying is not enough, since NaN times 0 is NaN
    return flat, views


def _laid_out_like(parameter: Tensor, memory: Tensor) -> Tensor:
    """torch's `_foreach` operators use one kernel for a whole list only if the tensors' layouts match."""
    if parameter.ndim == 4 and parameter.is_contiguous(memory_format=torch.channels_last):
        return memory.as_strided(parameter.shape, parameter.stride())
    return memory.view(parameter.shape)


def update_average(averages: list[Tensor], values: list[Tensor], decay: float, keep: Tensor) -> None:
    """One step of a moving average, in place. If `keep` is 0, `values` must be zeros, and nothing changes."""
    torch._foreach_mul_(averages, 1 - keep * (1 - decay))
    torch._foreach_add_(averages, values, alpha=1 - decay)
