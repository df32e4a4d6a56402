"""Filling in the settings that depend on the data and on the weights."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dtrain.config import Config
from dtrain.config.values import height_width, size
from dtrain.data.sources.base import Source
from dtrain.data.transforms.decode import open_picture
from dtrain.errors import BadImage, UserError
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import preserve_global_rng, seed_global_rng

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
SMALL_SIDE = 96
_PROBES = 8


def probe(source: Source) -> list[list[tuple[int, ...]]]:
    """The [H, W, C] of each image of the first few samples."""
    shapes = []
    with preserve_global_rng():
        seed_global_rng(0)
        for index in range(min(len(source), 100)):
            with suppress(BadImage):
                shapes.append([open_picture(image, None).shape for image in source.read(index)[0]])
            if len(shapes) == _PROBES:
                break
    if not shapes:
        try:
            [open_picture(image, None) for image in source.read(0)[0]]
        except BadImage as error:
            raise source.unreadable(0, error) from None
    return shapes


def resolve_images(config: Config, source: Source, weights: Mapping[str, Any]) -> Config:
    """`config` without a None among its image settings. `weights` is the pretrained preprocessing."""
    shapes = probe(source)
    sides = {shape[:2] for sample in shapes for shape in sample}
    small = size(min(sides)) if len(sides) == 1 and max(min(sides)) <= SMALL_SIDE else None
    fallback = IMAGENET | {"image_size": small or 224, "interpolation": "bilinear", "crop_mode": "center"}
    known: dict[str, Any] = fallback | source.defaults | dict(weights)
    if small and config.max_upscale:
        largest = [round(side * config.max_upscale) for side in height_width(small)]
        if max(largest) < max(height_width(known["image_size"])):
            known["image_size"] = known["eval_image_size"] = size(largest)

    def chosen(name: str, otherwise: Any = None) -> Any:
        return known.get(name, otherwise) if getattr(config, name) is None else getattr(config, name)

    image_size, stacked = chosen("image_size"), len(shapes[0])
    own_channels = sum(shape[2] for shape in shapes[0])
    channels = chosen("channels", 3 if own_channels == 1 and weights else own_channels)
    if channels % stacked:
        raise UserError(f"--channels {channels} does not divide among the {stacked} images of a sample.")
    augment = chosen("augment", "padded-crop" if size(image_size) == small else "resized-crop")
    if config.image_size:
        known.pop("eval_image_size", None)
    eval_size = chosen("eval_image_size", image_size)
    start = height_width(config.start_image_size or image_size)
    if any(first > last for first, last in zip(start, height_width(image_size), strict=True)):
        raise UserError("--start-image-size must not be larger than --image-size.")
    if small and not weights:
        known["crop_pct"] = 1.0
    return dataclasses.replace(
        config,
        image_size=image_size,
        eval_image_size=eval_size,
        channels=channels,
        augment=augment,
        flip=chosen("flip", True) if augment != "none" else bool(config.flip),
        crop_pct=chosen("crop_pct", 0.875),
        crop_mode=chosen("crop_mode"),
        interpolation=chosen("interpolation"),
        mean=per_channel("mean", chosen("mean"), channels) if config.normalize else (0.0,) * channels,
        std=per_channel("std", chosen("std"), channels) if config.normalize else (1.0,) * channels,
        shuffle=config.shuffle or ("full" if source.shards is None or config.balance_classes else "lanes"),
    )


def per_channel(name: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) == channels or len(values) == 1 or (len(values) == 3 and channels % 3 == 0):
        return tuple(values) * (channels // len(values))
    average = round(sum(values) / len(values), 6)
    log.warning(f"--{name} has {len(values)} values for {channels} channel(s): using their average, {average}.")
    return (average,) * channels
