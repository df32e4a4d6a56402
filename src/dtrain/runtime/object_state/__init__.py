"""What a Python object is made of, in a form that can be compared between processes and between days.

This is what tells `make_focal(0)` from `make_focal(5)`. An object is taken apart into its code and its values, each
under a readable path such as `loss.gamma`. Nothing is pickled, and none of the user's code is called.

`code` reads functions and classes, `values` reads what has no parts, `attributes` chooses the attributes that count,
and `walk` puts the three together. `methods` tells which attributes a call reads and which it changes.
`changes` remembers what a run did to the objects.
"""

from collections.abc import Iterable

from torch import nn

from dtrain.runtime.object_state.values import short_digest, tensor_text
from dtrain.runtime.object_state.walk import Description, Walk

__all__ = ["Description", "describe", "describe_model", "parameters_digest"]


def describe(part: object, name: str, skip: Iterable[object] = ()) -> Description:
    """Describe a loss, a transform, a metric, an optimizer or any other object.

    The user's functions count by their source, without comments and layout, and by the defaults, captured values and
    module-level names that they use. A library's count by name. Tensors count by value, on whatever device.

    Args:
        part: The object.
        name: The start of every path.
        skip: Objects that count as a fixed token wherever they are met, such as the model being trained. A module's
            layers, parameters and buffers are skipped with it.

    Example:
        describe(make_focal(5), "loss").values == {"loss": "function 3f0c...", "loss.gamma": "5"}
    """
    skipped = []
    for item in skip:
        skipped.append(item)
        if isinstance(item, nn.Module):
            skipped += [*item.modules(), *item.parameters(), *item.buffers()]
    return Walk(skip=skipped).describe(part, name)


def describe_model(model: nn.Module, name: str = "model") -> Description:
    """Describe a model's classes, its plain attributes such as a dropout rate, and which parameters are frozen.

    Its weights, its buffers, its training mode and the hooks that dtrain adds do not count.
    """
    description = Walk(skip=[*model.parameters(), *model.buffers()], with_weights=False).describe(model, name)
    frozen = [key for key, parameter in model.named_parameters() if not parameter.requires_grad]
    if frozen:
        description.values[f"{name}.(frozen parameters)"] = short_digest(frozen)
    return description


def parameters_digest(model: nn.Module) -> str:
    """A digest of the values of a model's parameters."""
    return short_digest(*map(tensor_text, model.parameters()))
