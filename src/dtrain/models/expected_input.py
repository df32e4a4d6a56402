"""What a model says of its own input: the size of its patches, and for an object from Python its preprocessing."""

import json
import re
from typing import Any

from torch import nn

from dtrain.config import ResolvedConfig
from dtrain.config.values import flag, height_width, is_placeholder
from dtrain.errors import UserError
from dtrain.models import hub
from dtrain.models.head_and_stem import stem_of
from dtrain.models.hub import names
from dtrain.models.hub.repository import Repository
from dtrain.models.weights import Weights, from_timm_cfg

_SMALLEST_PATCH = 8  # a convolutional net may begin with smaller ones, and then loses at most a few pixels
# As timm and torchvision name their transformers, and as transformers describes its own.
_PATCH = re.compile(r'(?:patch|vit_[blh]_|"patch_size": )(\d+)')


def patch_size(model: str, weights: Weights) -> int:
    """The side of the patches of a vision transformer that is yet to be built. It is 1 for any other model."""
    description = weights.name if is_placeholder(model) else model
    if names.is_repository(model):
        description = weights.hub_config or json.dumps(Repository(model).config)
    found = _PATCH.search(description)
    return int(found[1]) if found and int(found[1]) >= _SMALLEST_PATCH else 1


def _patch_of(model: nn.Module) -> tuple[int, ...]:
    """The (height, width) of the patches into which the first layer cuts an image, or (1, 1)."""
    _, stem = stem_of(model) or ("", None)
    if stem is None or stem.stride != stem.kernel_size or min(stem.stride) < _SMALLEST_PATCH:
        return 1, 1
    pads_the_image = any(getattr(layer, "dynamic_img_pad", False) for layer in model.modules())
    return (1, 1) if pads_the_image else stem.stride


def check_sees_whole_images(model: nn.Module, config: ResolvedConfig) -> None:
    """Refuse a size that is no multiple of the patch. The model would silently ignore the right and lower edges."""
    patch = _patch_of(model)
    for name in ("image_size", "eval_image_size"):
        for side, step in zip(height_width(getattr(config, name)), patch, strict=True):
            if side % step:
                raise UserError(
                    f"{config.model} cuts images into patches of {step} pixels, so it would never see the last "
                    f"{side % step} of {side}. Give {flag(name)} a multiple, such as {side - side % step + step}."
                )


def is_pretrained(model: Any) -> bool:
    """Whether `model` is one of timm's or transformers' with trained weights.

    Neither library records that. But both start all the gains of a normalisation layer at one value.
    """
    if not (hasattr(model, "pretrained_cfg") or hasattr(model, "name_or_path")):
        return False
    gains = [value for name, value in model.named_parameters() if name.endswith("weight") and value.ndim == 1]
    return any(bool((gain != gain[0]).any()) for gain in gains)


def weights_of_object(model: Any) -> Weights:
    """The preprocessing that a model for which `is_pretrained` holds was published with."""
    if hasattr(model, "pretrained_cfg"):
        described = dict(model.pretrained_cfg)
        built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
        _, stem = stem_of(model) or ("", None)
        channels, *size = described["input_size"]
        described["input_size"] = (stem.in_channels if stem else channels, *(built_for or size))
        return from_timm_cfg(described.get("hf_hub_id") or described["architecture"], described)
    if not model.name_or_path:
        return Weights(type(model).__name__)
    return hub.describe(model.name_or_path if names.folder_of(model.name_or_path) else f"hf/{model.name_or_path}")


def takes_any_size(model: nn.Module) -> bool:
    """Whether an object from Python may be given another size than its own. Most transformers are built for one."""
    return hasattr(model, "set_input_size") or (_patch_of(model) == (1, 1) and not hasattr(model, "patch_embed"))


def fit_to_size(model: Any, size: tuple[int, int]) -> None:
    """Have one of timm's transformers, if it takes only another size, resample its position embedding for this one."""
    patches = getattr(model, "patch_embed", None)
    is_for_other_size = getattr(patches, "strict_img_size", False) and getattr(patches, "img_size", size) != size
    if is_for_other_size and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=size)
