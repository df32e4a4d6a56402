"""Translating between transformers' image processors and dtrain's image settings."""

import re
from typing import Any

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.errors import UserError, require
from dtrain.models.hub.repository import Repository, read_json
from dtrain.models.weights import Weights

FILE = "preprocessor_config.json"
_PILLOW_FILTERS = {"nearest": 0, "bilinear": 2, "bicubic": 3}
_CONVNEXT_SQUASHES_FROM = 384


def describe_input(repository: Repository) -> Weights:
    """The settings, such as `image_size` and `mean`, that give the pixels of the repository's image processor."""
    path = repository.file(FILE)
    if path is None:
        return Weights(repository.name)
    stated = {name: value for name, value in read_json(path).items() if name != "auto_map"}
    transformers = require("transformers", f"--model {repository.name}")
    try:
        # The file may leave out any setting, and the processor's class has the defaults. Old files name it otherwise.
        class_name = stated.get("image_processor_type") or stated.get("feature_extractor_type")
        if class_name:
            family = re.sub(r"(FeatureExtractor|ImageProcessor(Fast|Pil)?)$", "", class_name)
            processor = getattr(transformers, f"{family}ImageProcessor").from_dict(stated)
        else:  # the oldest do not name it at all, and then it follows from the model's type
            processor = transformers.AutoImageProcessor.from_pretrained(repository.folder, trust_remote_code=False)
        is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
        return Weights(repository.name, _geometry(processor) | _normalisation(processor), is_bgr=is_bgr)
    except (ValueError, TypeError, KeyError, AttributeError, OSError, ZeroDivisionError) as error:
        raise UserError(
            f"dtrain cannot follow {path} ({str(error)[:150].strip()}), and runs no code from a model's repository. "
            "Copy the model's folder without that file, and give --image-size, --crop-pct, --mean and --std."
        ) from None


def _geometry(processor: Any) -> dict[str, Any]:
    filters = {number: name for name, number in _PILLOW_FILTERS.items()}
    settings: dict[str, Any] = {"interpolation": filters.get(processor.resample, "bicubic")}
    size = dict(processor.size)
    short_side = size.get("shortest_edge")
    resized = (short_side, short_side) if short_side else (size["height"], size["width"])
    settings |= {"image_size": resized, "crop_pct": 1.0, "crop_mode": "center-floor" if short_side else "squash"}

    if getattr(processor, "crop_pct", None):  # ConvNeXt's and PoolFormer's `size` is that of the crop
        if "ConvNext" in type(processor).__name__ and resized[0] >= _CONVNEXT_SQUASHES_FROM:
            return settings | {"crop_mode": "squash"}
        return settings | {"crop_pct": processor.crop_pct}
    if getattr(processor, "do_center_crop", False):
        crop = dict(processor.crop_size)
        settings |= {"image_size": (crop["height"], crop["width"]), "crop_pct": crop["height"] / resized[0]}
        if short_side and "Levit" in type(processor).__name__:  # it enlarges `size` by itself
            settings["crop_pct"] *= 224 / 256
    return settings


def _normalisation(processor: Any) -> dict[str, Any]:
    mean, std = [0.0], [1.0]
    if getattr(processor, "do_normalize", False):
        mean, std = _as_list(processor.image_mean), _as_list(processor.image_std)
    if getattr(processor, "rescale_offset", False):  # EfficientNet's may subtract 1, and divide by the std again
        mean = [value + 1 for value in mean]
    if getattr(processor, "include_top", False):
        std = (np.array(std) * processor.image_std).tolist()
    white = 255 * processor.rescale_factor if processor.do_rescale else 255  # in dtrain, white is 1
    return {
        "mean": tuple(round(value / white, 10) for value in mean),
        "std": tuple(round(value / white, 10) for value in std),
    }


def _as_list(values: Any) -> list[float]:
    return [values] if isinstance(values, int | float) else list(values)


def processor_config(config: ResolvedConfig) -> dict[str, Any]:
    """A `preprocessor_config.json` for the run's evaluation transform. BiT's processor has all of its steps."""
    channels, height, width = config.eval_input_shape
    resized_height, resized_width = (int(side / config.crop_pct + 1e-6) for side in (height, width))
    size = {"shortest_edge": max(resized_height, resized_width)}
    if config.crop_mode == "squash":
        size = {"height": resized_height, "width": resized_width}
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": channels == 3,
        "do_resize": True,
        "size": size,
        "resample": _PILLOW_FILTERS[config.interpolation],
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": list(config.mean),
        "image_std": list(config.std),
    }
