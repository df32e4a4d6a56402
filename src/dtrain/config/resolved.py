"""Configs in which every value has been decided."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

from dtrain.config.config import Config
from dtrain.config.sections import ImageConfig
from dtrain.config.values import Size, height_width


class ResolvedImageConfig(ImageConfig):
    """The image settings, once the data and the pretrained weights have filled in what the user left out."""

    image_size: Size
    eval_image_size: Size
    augment: Literal["resized-crop", "padded-crop", "none"]
    flip: bool
    crop_pct: float
    crop_mode: Literal["center", "center-floor", "squash", "border"]
    interpolation: Literal["bilinear", "bicubic", "nearest"]
    mean: tuple[float, ...]  # a value for each input channel
    std: tuple[float, ...]
    pixel_range: tuple[float, float] | None

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """One training image's [C, H, W]."""
        return (len(self.mean), *height_width(self.image_size))

    @property
    def eval_input_shape(self) -> tuple[int, int, int]:
        return (len(self.mean), *height_width(self.eval_image_size))


class ResolvedConfig(ResolvedImageConfig, Config):
    """A config in which nothing is left to work out. It is what a run stores as `config.toml`."""

    task: str
    channels: int
    shuffle: Literal["full", "lanes", "none"]
    model: str
    lr: float
    loss: str
    best_by: str

    @classmethod
    def of(cls, config: Config, decided: Mapping[str, Any]) -> "ResolvedConfig":
        """`config` with the `decided` values. Those that the user had left open are remembered in `derived`."""
        left_open = {name for name, value in decided.items() if value is not None and _is_open(getattr(config, name))}
        derived = tuple(sorted({*config.derived, *left_open}))
        settings: dict[str, Any] = {**vars(config), **decided, "derived": derived}
        return cls(**settings)


# The settings that dtrain decides if they are None. For any other, None is the final value.
DECIDED = {*inspect.get_annotations(ResolvedImageConfig), *inspect.get_annotations(ResolvedConfig), "num_classes"}


def _is_open(value: Any) -> bool:
    return value is None or value == {}
