"""`--backbone-lr-scale auto`: a learning rate for a pretrained backbone that follows the size of its weights.

Adam moves each weight by about the learning rate, however large the weight is. The weights of DINOv2-small are around
0.016, and those of timm's `resnet18.a1_in1k` are around 0.24, so a rate that suits the second destroys the first.
"""

import statistics
from collections.abc import Sequence

from torch import nn

from dtrain.runtime.logs import log

# The scale for weights of size 1. Batch norm takes the mean out of each layer's output again, and with it much of
# what a step disturbs, so such a net can take larger steps. Both numbers come from short trials of those two models.
_WITH_BATCH_NORM = 1.2
_WITH_OTHER_NORMS = 0.28
# A head that the probe has fitted takes about a fifth of a new one's rate, and the backbone's is to stay the same.
_AFTER_A_PROBE = 4.5
# The scale under `--lora`, whatever the weights. A step of two thin matrices changes a layer's output far less than a
# step of its whole weight does, so adapters take ten times the backbone's rate, or more.
OF_ADAPTERS = 0.5


def automatic_scale(model: nn.Module, weights: Sequence[nn.Parameter], head_is_fitted: bool = False) -> float:
    """The backbone's learning rate as a multiple of the head's. `weights` are the backbone's matrices and kernels."""
    if any(".lora_A." in name for name, _ in model.named_parameters()):
        return OF_ADAPTERS
    sizes = [weight.detach().double().square().mean().sqrt().item() for weight in weights if weight.requires_grad]
    if not sizes:
        return 1.0
    typical_size = float(f"{statistics.median(sizes):.3g}")  # rounded, so that ranks on unlike hardware agree
    is_batch_normalised = _mostly_has_batch_norm(model) and not head_is_fitted  # which fixes its statistics
    scale = typical_size * (_WITH_BATCH_NORM if is_batch_normalised else _WITH_OTHER_NORMS)
    if head_is_fitted:
        scale *= _AFTER_A_PROBE
    log.info(
        f"--backbone-lr-scale auto is {scale:.2g}, for weights of about {typical_size:.2g} "
        f"{'with' if is_batch_normalised else 'without'} batch statistics."
    )
    return scale


def _mostly_has_batch_norm(model: nn.Module) -> bool:
    """One batch norm in a transformer's stem or head does not count."""
    batch_norms, other_norms = 0, 0
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            batch_norms += 1
        elif "Norm" in type(module).__name__ and list(module.parameters(recurse=False)):  # not a Conv2dNormActivation
            other_norms += 1
    return batch_norms > other_norms
