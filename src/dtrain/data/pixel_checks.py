"""Whether 16-bit, 32-bit and float images keep their content as bytes, judged by a few samples.

`transforms.bit_depth` has the conversion, and calls such images *deep*.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dtrain.config import DataConfig
from dtrain.data import format1
from dtrain.data.sources.base import Source
from dtrain.data.transforms.bit_depth import to_uint8
from dtrain.data.transforms.decode import Stored, decode, deep_values, is_npy
from dtrain.errors import BadImage, UserError
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import preserve_global_rng, seed_global_rng

_FIRST_LOOK = 8  # the samples that are read to see whether any is deep
_SECOND_LOOK = 32  # and if one is, those that are measured
_MOST_VALUES = 50_000  # that are taken from one image
_FEW_LEVELS = 128  # of a byte's 256. Fewer are worth a warning.
_NEXT_TO_NO_LEVELS = 4


class _Survey(NamedTuple):
    """Some of a source's deep values, and what becomes of them."""

    values: np.ndarray  # float64, finite
    dtype: np.dtype  # of the first deep image
    levels: int  # how many different bytes they become; 0 if they cannot be decoded without a range
    is_most: bool  # whether at least half of the samples that were read are deep

    def is_reduced_to(self, most_levels: int) -> bool:
        """Whether so few levels are left, and not because the images have no more."""
        return self.levels <= most_levels and self.levels < len(np.unique(self.values))

    @property
    def is_clipped(self) -> bool:
        """Whether, without a range, some values lie beyond the 16 bits that are scaled."""
        return self.values.min() <= -1 or self.values.max() > 65535


def refuse_lost_pixels(source: Source, config: DataConfig) -> None:
    """Stop a new training run that has no `--pixel-range`, if next to nothing of the images would be left."""
    survey = None if config.pixel_range else _survey(source, config)
    if survey and survey.is_most and survey.is_reduced_to(_NEXT_TO_NO_LEVELS):
        format1.refuse_unless_stored(config, _problem(source, survey, config), _cure(survey))


def warn_of_lost_pixels(source: Source, config: DataConfig, is_range_given: bool) -> None:
    """Warn if deep images lose much as bytes, or if the user gave a `--pixel-range` and no image is deep.

    Raises:
        UserError: If a user's dataset gives values that cannot be read at all without a range.
    """
    survey = _survey(source, config)
    if survey is None:
        if is_range_given:
            log.warning(f"--pixel-range leaves 8-bit images as they are, and those read from {source.name} are such.")
        return
    if survey.levels == 0 and source.runs_user_code:
        raise UserError(f"{_problem(source, survey, config)} {_cure(survey)}")
    if config.pixel_range:
        is_lossy = survey.is_reduced_to(_NEXT_TO_NO_LEVELS)
    else:
        is_lossy = survey.is_clipped or survey.is_reduced_to(_FEW_LEVELS)
    if is_lossy:
        log.warning(f"{_problem(source, survey, config)} {_cure(survey)}")


def _problem(source: Source, survey: _Survey, config: DataConfig) -> str:
    kind = f"{8 * survey.dtype.itemsize}-bit"
    if survey.dtype.kind == "f":
        kind += " float"
    seen = f"The {kind} images of {source.name} have values from {survey.values.min():g} to {survey.values.max():g}"
    if config.pixel_range:
        low, high = config.pixel_range
        return f"{seen}, which --pixel-range {low:g} {high:g} reduces to {survey.levels} of a byte's 256 levels."
    if survey.levels == 0:
        return f"{seen}, and only uint8, uint16 and floats from 0 to 1 have a range by default."
    if survey.is_clipped:
        return f"{seen}. Those beyond 0 to 65535 are clipped, and {survey.levels} of a byte's 256 levels are left."
    return f"{seen}, which are reduced to {survey.levels} of a byte's 256 levels."


def _cure(survey: _Survey) -> str:
    # A few stuck pixels of a sensor should not set the range.
    low, high = np.quantile(survey.values, [0.0001, 0.9999], method="nearest")
    if low == high:
        low, high = survey.values.min(), survey.values.max()
    if survey.dtype.kind != "f" and low >= 0:
        all_bits = 2 ** int(high).bit_length() - 1
        if high - low > all_bits / 4:  # the values fill their bits, as a 12-bit sensor's do
            low, high = 0, all_bits
    if low == high:
        high = low + 1
    numbers = " ".join(np.format_float_positional(end, 10, fractional=False, trim="-") for end in (low, high))
    if survey.dtype.kind == "f" and low < 0:
        return (
            "Leave out Normalize: dtrain applies --mean and --std on the device. If these are the data's own values, "
            f"give those of black and white, such as --pixel-range {numbers}."
        )
    return f"Give the values of black and white, such as --pixel-range {numbers}."


def _survey(source: Source, config: DataConfig) -> _Survey | None:
    """Measure the deep images among a few samples. Return None if there are none."""
    if source.pixels is not None:
        return None
    # Samples from all over would each open a shard. A user's dataset is asked for as little as possible.
    from_all_over = source.shards is None and not source.runs_user_code
    if next(_deep_images(source, _FIRST_LOOK, from_all_over), None) is None:
        return None

    dtypes, kept_values = [], []
    is_level_used = np.zeros(256, bool)
    for image, values in _deep_images(source, _SECOND_LOOK, from_all_over=source.shards is None):
        finite = values[np.isfinite(values)]
        if finite.size == 0:
            continue
        dtypes.append(values.dtype)
        stride = math.ceil(finite.size / _MOST_VALUES)
        kept_values.append(np.append(finite[::stride], [finite.min(), finite.max()]).astype(np.float64))
        with suppress(UserError):  # it needs a range, and adds no level
            is_level_used[_as_bytes(image, values, config)] = True
    if not dtypes:
        return None
    is_most = len(dtypes) >= min(_SECOND_LOOK, len(source)) / 2
    return _Survey(np.concatenate(kept_values), dtypes[0], levels=int(is_level_used.sum()), is_most=is_most)


def _as_bytes(image: Stored, values: np.ndarray, config: DataConfig) -> np.ndarray:
    if isinstance(image, bytes) and not is_npy(image):  # without a range, each kind of file has its own rule
        return decode(image, None, config.pixel_range)
    return to_uint8(values, config.pixel_range)


def _deep_images(source: Source, count: int, from_all_over: bool) -> Iterator[tuple[Stored, np.ndarray]]:
    """Yield each deep image of `count` samples, with its values."""
    count = min(count, len(source))
    indices = np.linspace(0, len(source) - 1, count).astype(np.int64) if from_all_over else np.arange(count)
    for index in indices.tolist():
        try:
            with preserve_global_rng():
                seed_global_rng(index)  # a user's dataset may draw random numbers, and the ranks must agree
                images, _ = source.read(index)
            pairs = [(image, deep_values(image)) for image in images]
        except BadImage:
            continue
        yield from ((image, values) for image, values in pairs if values is not None)
