"""Deciding the image settings that the user left open, from the data and from the pretrained weights."""

from collections.abc import Mapping
from typing import Any

from dtrain.config import Config, DataConfig
from dtrain.config.values import Size, height_width, size
from dtrain.data import format1
from dtrain.data.sources.base import Source
from dtrain.data.transforms.decode import Stored, channels_last, is_npy, open_picture, read_npy
from dtrain.errors import BadImage, UserError
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import preserve_global_rng, seed_global_rng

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
_PROBES, _MOST_TRIES = 8, 100

Shapes = list[list[tuple[int, ...]]]  # for each sample, the [H, W, C] of each of its images


def first_shapes(source: Source, config: DataConfig | None = None) -> Shapes:
    """The shapes of the first few readable samples. Without `config`, a `.npy` file's axes are as it has them."""
    shapes: Shapes = []
    errors = []
    with preserve_global_rng():
        seed_global_rng(0)  # a user's dataset may draw random numbers
        for index in range(min(len(source), _MOST_TRIES)):
            try:
                images, _ = source.read(index)
                shapes.append([_shape_of(image, len(images), config) for image in images])
                if len(shapes) == 1:
                    _show_channels_first(source, images[0], shapes[0][0])
            except BadImage as error:
                errors.append(error)
            if len(shapes) == _PROBES:
                break
    if not shapes:
        raise source.unreadable(0, errors[0])
    return shapes


def _shape_of(image: Stored, images_per_sample: int, config: DataConfig | None) -> tuple[int, ...]:
    if not isinstance(image, bytes):
        return image.shape
    if is_npy(image):
        values = read_npy(image)
        if config is None or not format1.rules(config).exif_and_channel_axis_are_read:
            return values.shape  # the run's channels then keep the axes where they are
        return channels_last(values, config.channels // images_per_sample if config.channels else None).shape
    try:
        return open_picture(image, None).shape
    except BadImage:  # floats beyond 0 to 1 are readable only with a range, and any range gives the shape
        return open_picture(image, None, pixel_range=(0, 1)).shape


def _show_channels_first(source: Source, image: Stored, shape: tuple[int, ...]) -> None:
    """Say so if a `.npy` file is taken to have another `shape` than it states."""
    if isinstance(image, bytes) and is_npy(image) and read_npy(image).shape != shape:
        log.info(f"Images of {source.name}, such as {list(read_npy(image).shape)}, are read as channels first.")


def decide_image_settings(config: Config, source: Source, of_weights: Mapping[str, Any]) -> dict[str, Any]:
    """A value for every image setting that may be None.

    The user's own value wins, then the preprocessing `of_weights`, then the data set's own defaults.
    """
    shapes = first_shapes(source, config)
    small_size = _small_size(shapes)
    defaults = _defaults(config, source, of_weights, small_size)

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

    own_channels = sum(channels for _, _, channels in shapes[0])
    if own_channels == 1 and of_weights:  # pretrained weights expect colour
        own_channels = 3
    channels = chosen("channels", own_channels)
    if channels % len(shapes[0]):
        raise UserError(f"--channels {channels} does not divide among the {len(shapes[0])} images of a sample.")

    augment = chosen("augment", "padded-crop" if size(image_size) == small_size else "resized-crop")
    mean, std = (0.0,) * channels, (1.0,) * channels
    if config.normalize:
        mean, std = _per_channel("mean", chosen("mean"), channels), _per_channel("std", chosen("std"), channels)
    return {
        "image_size": image_size,
        "eval_image_size": chosen("eval_image_size", image_size),
        "channels": channels,
        "pixel_range": decide_pixel_range(config, source, of_weights),
        "augment": augment,
        "flip": bool(config.flip) if augment == "none" else chosen("flip"),
        "crop_pct": chosen("crop_pct"),
        "crop_mode": chosen("crop_mode"),
        "interpolation": chosen("interpolation"),
        "mean": mean,
        "std": std,
    }


def decide_pixel_range(config: Config, source: Source, of_weights: Mapping[str, Any]) -> tuple[float, float] | None:
    """The user's own, or else the data's, which `pack` notes, or else that of the run that `--pretrained` names."""
    inherited = source.defaults.get("pixel_range") or of_weights.get("pixel_range")
    if config.pixel_range or not inherited:
        return config.pixel_range
    low, high = inherited
    origin = source.name if "pixel_range" in source.defaults else "the pretrained weights"
    log.info(f"Using --pixel-range {low:g} {high:g}, which comes with {origin}.")
    return low, high


def _small_size(shapes: Shapes) -> Size | None:
    """The images' size, if they are all equal and small."""
    first, *others = {shape[:2] for sample in shapes for shape in sample}
    return size(first) if not others and max(first) <= SMALL_SIDE else None


def _defaults(config: Config, source: Source, of_weights: Mapping[str, Any], small_size: Size | None) -> dict[str, Any]:
    of_small_images = {"image_size": small_size} if small_size else {}
    defaults: dict[str, Any] = {**_LAST_RESORT, **of_small_images, **source.defaults, **of_weights}
    if small_size and not of_weights:
        defaults["crop_pct"] = 1.0
    if small_size and config.max_upscale:
        largest = [round(side * config.max_upscale) for side in height_width(small_size)]
        if max(largest) < max(height_width(defaults["image_size"])):
            defaults["image_size"] = defaults["eval_image_size"] = size(largest)
    if config.image_size:  # the weights' evaluation size goes with their own training size
        defaults.pop("eval_image_size", None)
    return defaults


def _per_channel(name: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """One value serves every channel, and three serve each image of a stack."""
    if len(values) in (1, channels) or (len(values) == 3 and channels % 3 == 0):
        return tuple(values) * (channels // len(values))
    average = round(sum(values) / len(values), 6)
    log.warning(f"--{name} has {len(values)} values for {channels} channel(s): using their average, {average}.")
    return (average,) * channels
