"""Low-rank adapters (`--lora`): beside a frozen weight W, two thin matrices learn the update `ALPHA / rank * B @ A`.

peft puts them into a model for training. Everything else works on *merged* weights, to which the update has been
added. Those have the names and shapes of the plain model's, and merging takes no peft.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.errors import UserError, require

# Both are part of the stored format. With one alpha for all ranks, one learning rate suits them all.
ALPHA = 8
_NAME = "dtrain"  # tells these adapters from any that a user's model has brought
_A, _B = f".lora_A.{_NAME}.weight", f".lora_B.{_NAME}.weight"


def add_adapters(model: nn.Module, blocks: Sequence[str], rank: int) -> None:
    """Adapt each linear layer and convolution in the named `blocks`, in place, and freeze all but the adapters.

    B starts at zero, so the model's outputs stay as they were. A is drawn from torch's global generator.
    """
    peft = require("peft", "--lora")
    if any("lora_A" in name for name, _ in model.named_parameters()):
        raise UserError("--lora: this model has adapters already. Leave the flag out, and they are trained.")
    layers = [layer for block in blocks for layer in model.get_submodule(block).named_modules(prefix=block)]
    targets = [name for name, layer in layers if _can_be_adapted(layer)]
    if not targets:
        raise UserError("--lora: this model's blocks have no plain linear layer or convolution. Try --train-blocks.")
    for _, layer in layers:
        if hasattr(layer, "qkv_bias_separate"):  # or timm's BEiT, EVA and Swin V2 use qkv's weight without calling it
            layer.qkv_bias_separate = True

    settings = peft.LoraConfig(r=rank, lora_alpha=ALPHA, target_modules="|".join(map(re.escape, targets)))
    peft.inject_adapter_in_model(settings, model, adapter_name=_NAME)
    del model.peft_config  # the layers do without it, and the model is to end as plain as it came


def _can_be_adapted(layer: nn.Module) -> bool:
    """A subclass may pad its input or standardise its weight, and merging would then change its outputs."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear


def is_adapter(name: str) -> bool:
    """Whether the parameter `name` is one of an adapter's two matrices."""
    return f".{name}".endswith((_A, _B))


@torch.no_grad()
def merge_adapters(model: nn.Module) -> None:
    """Undo `add_adapters`, and keep what the adapters have learnt. A model without any stays as it is."""
    for name in [name.removesuffix(_A) for name, _ in model.named_parameters() if name.endswith(_A)]:
        layer = model.get_submodule(f"{name}.base_layer")
        weight = layer.get_parameter("weight")
        weight.copy_(_merged(weight, model.get_parameter(name + _A), model.get_parameter(name + _B)))
        model.set_submodule(name, layer)


def merged_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """The `state_dict` that a model with this one has after `merge_adapters`."""
    merged = dict(state)
    for name in [name.removesuffix(_A) for name in state if name.endswith(_A)]:
        weight = merged.pop(f"{name}.base_layer.weight")
        merged[f"{name}.weight"] = _merged(weight, merged.pop(name + _A), merged.pop(name + _B))
        if f"{name}.base_layer.bias" in merged:
            merged[f"{name}.bias"] = merged.pop(f"{name}.base_layer.bias")
    return merged


def _merged(weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`weight` is [outputs, inputs], `a` [rank, inputs] and `b` [outputs, rank]. A convolution's have two more axes."""
    update = b.flatten(1) @ a.flatten(1)
    return weight + ALPHA / len(a) * update.view(weight.shape)
