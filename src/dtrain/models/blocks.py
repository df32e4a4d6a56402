"""Finding a model's *blocks*: the units that it repeats, such as a ResNet's residual blocks or a ViT's layers.

They are found by inspecting the modules, so any model will do.
"""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from dtrain.models.adapters import is_adapter


def block_names(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """In order, the largest modules that stand in a series, have several weights, and repeat nothing themselves."""
    kinds = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        is_in_series = isinstance(module, nn.Sequential | nn.ModuleList) or kinds[type(child)] > 1
        if is_in_series and weight_count(child) >= 2 and not holds_repeated_blocks(child):
            yield prefix + name
        else:
            yield from block_names(child, f"{prefix}{name}.")


def holds_repeated_blocks(module: nn.Module) -> bool:
    """Whether anywhere in `module` there are two siblings of one class, each with several weights."""
    for parent in module.modules():
        kinds = Counter(type(child) for child in parent.children() if weight_count(child) >= 2)
        if max(kinds.values(), default=0) >= 2:
            return True
    return False


def weight_count(module: nn.Module) -> int:
    """How many weight matrices and kernels `module` has. An adapter counts as a part of the weight that it adapts."""
    parameters = [parameter for name, parameter in module.named_parameters() if not is_adapter(name)]
    return sum(1 for parameter in parameters if nn.parameter.is_lazy(parameter) or parameter.ndim >= 2)
