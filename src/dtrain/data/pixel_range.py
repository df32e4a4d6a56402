"""Which values of 16-bit, 32-bit and float images become black and white. `transforms/bit_depth.py` converts them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dtrain.config import Config
from dtrain.data.facts import BYTES, FLOATS, UINT16
from dtrain.data.sources.base import Source
from dtrain.data.transforms.bit_depth import FLOAT_SLACK, PixelRange
from dtrain.errors import UserError
from dtrain.runtime.logs import log

_FEW_LEVELS = 32  # of a byte's 256
_NEXT_TO_NO_LEVELS = 4
_OUTLIERS = 0.05  # the part of the images, at either end, that is not counted among the usual ones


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
    if config.pixel_range:
        if is_new_run:
            _check_given_range(config.pixel_range, deep, source)
        return config.pixel_range

    inherited = source.defaults.get("pixel_range") or of_weights.get("pixel_range")
    if inherited:
        low, high = inherited
        origin = source.name if "pixel_range" in source.defaults else "the pretrained weights"
        log.info(f"Using --pixel-range {low:g} {high:g}, which comes with {origin}.")
        return low, high
    is_read_as_in_training = config.has_deep_images and not is_new_run
    if not len(deep) or is_read_as_in_training or _needs_no_range(deep, source):
        return None

    whole = _range_of(deep["low"].min(), deep["high"].max(), deep)
    if is_new_run and not source.runs_user_code:
        _refuse_outliers(whole, deep, source)
        log.info(f"{_seen(deep, source)}, so they are read with {_as_flag(whole)}.")
        return whole
    problem = f"{_seen(deep, source)}. Give the values of black and white, such as {_as_flag(whole)}."
    if source.runs_user_code and deep["depth"].max() == FLOATS and whole[0] < 0:
        problem += " If it normalises them, leave out Normalize: dtrain applies --mean and --std on the device."
    raise UserError(problem)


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
        raise UserError(f"{_seen(deep, source)}, of which {_as_flag(given)} leaves next to nothing. Correct it.")


def _levels(low: Any, high: Any, pixel_range: PixelRange) -> float:
    """About how many of a byte's levels the values from `low` to `high` become."""
    black, white = pixel_range
    return 256 * (min(float(high), white) - max(float(low), black)) / (white - black)


def _seen(deep: np.ndarray, source: Source) -> str:
    return f"The images of {source.name} have values from {deep['low'].min():g} to {deep['high'].max():g}"


def _as_flag(pixel_range: PixelRange) -> str:
    return "--pixel-range " + " ".join(np.format_float_positional(end, trim="-") for end in pixel_range)
