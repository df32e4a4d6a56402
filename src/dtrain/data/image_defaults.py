"""Deciding the image settings that the user left open, from the data and from the pretrained weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dtrain.config import Config
from dtrain.config.values import Size, height_width, size
from dtrain.data.facts import BYTES, FLOATS, UINT16, survey
from dtrain.data.sources.base import Source
from dtrain.data.transforms.bit_depth import FLOAT_SLACK, PixelRange
from dtrain.data.transforms.decode import is_on_the_other_side
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime.logs import log

SMALL_SIDE = 96  # a set of equal images up to this size is treated as CIFAR is
_LAST_RESORT = {
    "image_size": 224,
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bilinear",
    "flip": True,
    "mean": (0.485, 0.456, 0.406),  # ImageNet's
    "std": (0.229, 0.224, 0.225),
}

Shapes = list[set[tuple[int, ...]]]  # for each image of a sample, every [H, W, C] that occurs

_FEW_LEVELS = 32  # of a byte's 256
_NEXT_TO_NO_LEVELS = 4
_OUTLIERS = 0.05  # the part of the images, at either end, that is not counted among the usual ones


def decide_image_settings(
    config: Config, source: Source, of_weights: Mapping[str, Any], world: World | None = None, patch: int = 1
) -> dict[str, Any]:
    """A value for every image setting that may be None.

    The user's own value wins, then the preprocessing `of_weights`, then what suits the data. With `world`, which a
    new run gives, every rank must call this. See `survey`. A size that is not the weights' own becomes a
    multiple of `patch`.
    """
    facts = survey(source, world)
    shapes = _shapes_by_image(facts, source, config)
    small_size = _small_size(shapes)
    defaults = _defaults(config, source, of_weights, small_size, patch)

    def chosen(name: str, otherwise: Any = None) -> Any:
        given = getattr(config, name)
        return defaults.get(name, otherwise) if given is None else given

    image_size = chosen("image_size")
    start = height_width(config.start_image_size or image_size)
    if any(first > last for first, last in zip(start, height_width(image_size), strict=True)):
        raise UserError("--start-image-size must not be larger than --image-size.")
    if config.rot90 and any(height != width for height, width in (start, height_width(image_size))):
        raise UserError(
            "--rot90 needs square training images. Give one number to --image-size (and to any --start-image-size), "
            "or use --flip and --vflip, which keep the shape."
        )

    own_channels = sum(max(channels for _, _, channels in of_image) for of_image in shapes)
    if own_channels == 1 and of_weights:  # pretrained weights expect colour
        own_channels = 3
    channels = chosen("channels", own_channels)
    if channels % len(shapes):
        raise UserError(f"--channels {channels} does not divide among the {len(shapes)} images of a sample.")

    augment = chosen("augment", "padded-crop" if size(image_size) == small_size else "resized-crop")
    mean, std = (0.0,) * channels, (1.0,) * channels
    if config.normalize:
        mean, std = _per_channel("mean", chosen("mean"), channels), _per_channel("std", chosen("std"), channels)
    return {
        "image_size": image_size,
        "eval_image_size": chosen("eval_image_size", image_size),
        "channels": channels,
        "pixel_range": decide_pixel_range(config, source, of_weights, facts, is_new_run=world is not None),
        "has_deep_images": bool((facts["depth"] != BYTES).any()) if world else config.has_deep_images,
        "augment": augment,
        "flip": bool(config.flip) if augment == "none" else chosen("flip"),
        "crop_pct": chosen("crop_pct"),
        "crop_mode": chosen("crop_mode"),
        "interpolation": chosen("interpolation"),
        "mean": mean,
        "std": std,
    }


def _shapes_by_image(facts: np.ndarray, source: Source, config: Config) -> Shapes:
    images_per_sample = facts.shape[1]
    wanted = config.channels // images_per_sample if config.channels else None
    shapes = []
    for of_image in facts.T:
        sides = [of_image[name] for name in ("height", "width", "channels")]
        bounds = [int(side.max()) + 1 for side in sides]
        numbers = np.unique(np.ravel_multi_index(sides, bounds))  # one for each shape, which sorts much faster
        distinct = set(map(tuple, np.transpose(np.unravel_index(numbers, bounds)).tolist()))
        # A user's dataset has put its arrays' channels last already.
        turned = {shape for shape in distinct if not source.runs_user_code and is_on_the_other_side(shape, 2, wanted)}
        if turned:
            log.info(f"Images of {source.name}, such as {list(min(turned))}, are read as channels first.")
        shapes.append((distinct - turned) | {(height, width, channels) for channels, height, width in turned})
    return shapes


def _small_size(shapes: Shapes) -> Size | None:
    """The images' size, if they are all equal and small."""
    first, *others = {shape[:2] for of_image in shapes for shape in of_image}
    return size(first) if not others and max(first) <= SMALL_SIDE else None


def _defaults(
    config: Config, source: Source, of_weights: Mapping[str, Any], small_size: Size | None, patch: int
) -> dict[str, Any]:
    of_small_images = {"image_size": small_size} if small_size else {}
    defaults: dict[str, Any] = {**_LAST_RESORT, **of_small_images, **source.defaults, **of_weights}
    if small_size and not of_weights:
        defaults["crop_pct"] = 1.0
    limits = []
    if small_size and config.max_upscale:
        limits.append([side * config.max_upscale for side in height_width(small_size)])
    if config.max_image_size and patch > 1:
        sides = height_width(defaults["image_size"])
        limits.append([side * config.max_image_size / max(sides) for side in sides])
    for limit in limits:
        largest = [patch * max(1, round(side / patch)) for side in limit]
        if max(largest) < max(height_width(defaults["image_size"])):
            defaults["image_size"] = defaults["eval_image_size"] = size(largest)
    if config.image_size:  # the weights' evaluation size goes with their own training size
        defaults.pop("eval_image_size", None)
    return defaults


def _per_channel(name: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """One value serves every channel, and three serve each image of a stack, or else their average does."""
    if len(values) in (1, channels) or (len(values) == 3 and channels % 3 == 0):
        return tuple(values) * (channels // len(values))
    if len(values) != 3:
        raise UserError(f"--{name} has {len(values)} values for {channels} channel(s). Give one, or one for each.")
    return (round(sum(values) / 3, 6),) * channels


def decide_pixel_range(
    config: Config, source: Source, of_weights: Mapping[str, Any], facts: np.ndarray, is_new_run: bool
) -> PixelRange | None:
    """The user's own range, or else a pack's, or else the pretrained weights', or else the one that the images span.

    Args:
        config: The settings.
        source: The images.
        of_weights: The preprocessing of the pretrained weights.
        facts: What `facts.survey` returned for `source`.
        is_new_run: Whether the images may set the range. Otherwise it must stay what it was in training.

    Returns:
        None if `to_uint8` needs no range.
    """
    deep = facts[facts["depth"] != BYTES]
    pixel_range = config.pixel_range or _inherited_range(source, of_weights)
    if pixel_range:
        if is_new_run:
            _check_given_range(pixel_range, deep, source)
        return pixel_range
    is_read_as_in_training = config.has_deep_images and not is_new_run
    if not len(deep) or is_read_as_in_training:
        return None

    whole = _range_of(deep["low"].min(), deep["high"].max(), deep)
    may_set_range = is_new_run and not source.runs_user_code
    if may_set_range:
        _refuse_outliers(whole, deep, source)
    if _needs_no_range(deep, source):
        return None
    if may_set_range:
        log.info(f"{_seen(deep, source)}, so they are read with {_as_flag(whole)}.")
        return whole
    problem = f"{_seen(deep, source)}. Give the values of black and white, such as {_as_flag(whole)}."
    if source.runs_user_code and deep["depth"].max() == FLOATS and whole[0] < 0:
        problem += " If it normalises them, leave out Normalize: dtrain applies --mean and --std on the device."
    raise UserError(problem)


def _inherited_range(source: Source, of_weights: Mapping[str, Any]) -> PixelRange | None:
    for origin, settings in ((source.name, source.defaults), ("the pretrained weights", of_weights)):
        if settings.get("pixel_range"):
            low, high = settings["pixel_range"]
            log.info(f"Using --pixel-range {low:g} {high:g}, which comes with {origin}.")
            return low, high
    return None


def _needs_no_range(deep: np.ndarray, source: Source) -> bool:
    """Whether the images fill their 16 bits, or are floats from 0 to 1."""
    low, high = deep["low"].min(), deep["high"].max()
    if (deep["depth"] == UINT16).all():
        return low == high or _range_of(low, high, deep) == (0, 65535)
    if (deep["depth"] == FLOATS).all() and low >= -FLOAT_SLACK and high <= 1 + FLOAT_SLACK:
        return source.runs_user_code or _levels(low, high, (0, 1)) > _FEW_LEVELS  # `ToTensor` gives dim ones too
    return False


def _range_of(lowest: np.floating, highest: np.floating, deep: np.ndarray) -> PixelRange:
    low, high = float(str(lowest)), float(str(highest))  # float32's shortest digits, which can be typed again
    if deep["depth"].max() != FLOATS and low >= 0:
        all_bits = 2 ** int(high).bit_length() - 1
        if high - low > all_bits / 4:  # the values fill their bits, as a 12-bit sensor's do
            return 0.0, float(all_bits)
    return low, high if high > low else low + 1


def _refuse_outliers(whole: PixelRange, deep: np.ndarray, source: Source) -> None:
    """A few far values may be a sensor's stuck pixels, or may be what the model is to find."""
    low = np.quantile(deep["low"], _OUTLIERS, method="higher")
    high = np.quantile(deep["high"], 1 - _OUTLIERS, method="lower")
    if low < high and _levels(low, high, whole) < _FEW_LEVELS:
        raise UserError(
            f"{_seen(deep, source)}, but most lie from {low:g} to {high:g}. Give "
            f"{_as_flag(_range_of(low, high, deep))} to clip the others, or {_as_flag(whole)} to keep them."
        )


def _check_given_range(given: PixelRange, deep: np.ndarray, source: Source) -> None:
    if not len(deep):
        log.info(f"--pixel-range leaves 8-bit images as they are, and those read from {source.name} are such.")
        return
    low, high = deep["low"].min(), deep["high"].max()
    if low < high and _levels(low, high, given) <= _NEXT_TO_NO_LEVELS:
        raise UserError(f"{_seen(deep, source)}, of which {_as_flag(given)} leaves next to nothing. Give another.")


def _levels(low: Any, high: Any, pixel_range: PixelRange) -> float:
    """About how many of a byte's levels the values from `low` to `high` become."""
    black, white = pixel_range
    return 256 * (min(float(high), white) - max(float(low), black)) / (white - black)


def _seen(deep: np.ndarray, source: Source) -> str:
    return f"The images of {source.name} have values from {deep['low'].min():g} to {deep['high'].max():g}"


def _as_flag(pixel_range: PixelRange) -> str:
    return "--pixel-range " + " ".join(np.format_float_positional(end, trim="-") for end in pixel_range)
