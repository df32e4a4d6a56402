"""An exponential moving average (EMA) of a model's parameters and buffers."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm


class Ema:
    """Keeps, as `self.model`, a copy of a model whose weights trail the trained ones. It often scores better.

    DDP keeps the parameters equal on all ranks, so each rank computes their average without communicating.

    Args:
        model: The model that is being trained, already on its device.
        decay: The share of the old average that an update keeps, such as 0.999.
        every: The number of optimizer steps from one update to the next.
    """

    def __init__(self, model: nn.Module, decay: float, every: int) -> None:
        self.model = _copy_of(model).requires_grad_(False).eval()
        self._decay = decay
        self._every = every
        pairs = list(zip(self.model.parameters(), model.parameters(), strict=True))
        self._trained = [(average, live) for average, live in pairs if live.requires_grad]
        self._frozen = [(average, live) for average, live in pairs if not live.requires_grad]
        # Buffers go by their names, because a layer may replace one rather than write into it.
        self._buffers: dict[torch.dtype, list[tuple[nn.Module, nn.Module, str]]] = {}
        for averaged, layer in zip(self.model.modules(), model.modules(), strict=True):
            for name, buffer in layer.named_buffers(recurse=False):
                if name not in getattr(layer, "_non_persistent_buffers_set", ()):  # a cache, or a constant
                    self._buffers.setdefault(buffer.dtype, []).append((averaged, layer, name))
        self._unit_vectors = _singular_vectors(self.model)

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        """Move the average towards the trained weights, if an update is due after `steps_done` optimizer steps."""
        if steps_done % self._every != 0:
            return
        update_number = steps_done // self._every
        # The decay rises from 0, or a short run's average would be mostly its random start.
        weight = 1 - min(self._decay, (update_number - 1) / (update_number + 9))
        if self._trained:
            trailing, trained = zip(*self._trained, strict=True)
            torch._foreach_lerp_(trailing, trained, weight)
        if self._frozen:
            copies, frozen = zip(*self._frozen, strict=True)
            torch._foreach_copy_(copies, frozen)
        for places in self._buffers.values():
            averages = [getattr(averaged, name) for averaged, _, name in places]
            _update_buffers(averages, [getattr(layer, name) for _, layer, name in places], weight)
        for vector in self._unit_vectors:
            vector.copy_(F.normalize(vector, dim=0))


def _update_buffers(averages: list[Tensor], lives: list[Tensor], weight: float) -> None:
    """They have one dtype. A constant keeps its bits, even the -inf of a mask, and a count is copied."""
    if averages[0].is_floating_point():
        average, live = (torch.cat([buffer.flatten() for buffer in buffers]) for buffers in (averages, lives))
        moved = torch.where((average == live) | ~average.isfinite(), live, average.lerp(live, weight))
        parts = moved.split([buffer.numel() for buffer in averages])
        lives = [part.view(buffer.shape) for part, buffer in zip(parts, averages, strict=True)]
    torch._foreach_copy_(averages, lives)


def _copy_of(model: nn.Module) -> nn.Module:
    """Weight norm and spectral norm leave a computed weight on their layer, which `deepcopy` alone would refuse."""
    attributes = [value for layer in model.modules() for value in vars(layer).values()]
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


def _singular_vectors(model: nn.Module) -> list[Tensor]:
    """Spectral norm's, in both of torch's forms. It needs their length to be 1, and an average is shorter."""
    vectors = []
    for layer in model.modules():
        names = [hook.name for hook in layer._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
        if isinstance(layer, _SpectralNorm) and hasattr(layer, "_u"):
            names.append("")
        vectors += [getattr(layer, f"{name}_{side}") for name in names for side in "uv"]
    return vectors
