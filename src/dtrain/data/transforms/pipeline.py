"""From a sample and its position in the epoch to the uint8 image that goes to the device.

torchvision's transforms draw from the global generator, so what they do depends on which worker runs them, and
when. These are handed their *draws* instead: uniform numbers in [0, 1) that depend only on the seed, the epoch
and the sample's position in it. The order of the draws and of the transforms is part of the stored format.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from dtrain.config import ImageConfig
from dtrain.config.config import ResolvedImageConfig
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.transforms import albumentations, bit_depth, geometry, kernels, policies
from dtrain.data.transforms.batch_crop import crop_and_flip
from dtrain.data.transforms.decode import Picture, Stored, decode, open_picture, pixels_of, to_pillow
from dtrain.data.transforms.geometry import Size
from dtrain.data.transforms.kernels import Colour, Image
from dtrain.data.transforms.user_images import as_stored
from dtrain.errors import UserError
from dtrain.runtime.seeding import key, seed_global_rng, uniforms

UserTransform = Callable[..., Any]
Draws = tuple[list[float], ...]  # of one sample

# Brightness, contrast, saturation and hue: the kernel, and the argument at which it changes nothing.
_JITTER_KERNELS = (
    (kernels.adjust_brightness, 1),
    (kernels.adjust_contrast, 1),
    (kernels.adjust_saturation, 1),
    (kernels.adjust_hue, 0),
)


class Pipeline:
    """Decodes, crops, flips and augments samples.

    All that is random comes from the draws. The pipeline keeps no state, so every worker gives the same bytes.

        out = np.empty((len(positions), 224, 224, pipeline.channels), np.uint8)
        for row, draws in enumerate(pipeline.draw(epoch, positions)):
            images, label = source.read(indices[row])
            pipeline.render(images, draws, out[row])

    Args:
        config: The image settings.
        seed: The run's seed.
        train: Whether to augment. In evaluation an image is only resized and cropped at its centre.
        transform: The user's own transform, which takes the place of the crop and the flip, or None.
    """

    def __init__(self, config: ResolvedImageConfig, seed: int, train: bool, transform: UserTransform | None) -> None:
        self.config = config
        self.seed = seed
        self.train = train
        self.user_transform = transform
        self._own_generators = [] if transform is None else albumentations.transforms_within(transform)
        self.channels = len(config.mean)
        #: uint8 [C]: the mean colour, which normalises to zero. It fills whatever is erased or uncovered.
        self.fill = np.rint(np.array(config.mean) * 255).astype(np.uint8)

        crops_and_flips = train and transform is None
        self._augment = config.augment if crops_and_flips else "none"
        self._flip_chance = 0.5 if crops_and_flips and config.flip else 0.0
        self._padding = 0
        self._crop_pct = config.crop_pct
        if self._augment == "padded-crop":
            self._padding = config.crop_padding
            self._crop_pct = 1.0
        if transform is not None:
            self._crop_pct = 1.0

        # The colour kernels know RGB and grey. They see 6 channels as two RGB images, and 4 as four grey ones.
        colours = 3 if self.channels % 3 == 0 else 1
        self._colour_groups = [slice(first, first + colours) for first in range(0, self.channels, colours)]
        #: What follows the crop and the flip.
        self.transforms = transforms_for(config) if train else []

    def draw(self, epoch: int, positions: np.ndarray, indices: np.ndarray | None = None) -> list[Draws]:
        """Return each position's draws: one list for the flip and the crop, then one for each transform.

        `indices` are the samples at those positions, if the two differ.
        """
        indices = positions if indices is None else indices
        tables = [self._flip_and_crop_draws(epoch, positions, indices, 1 + geometry.CROP_DRAWS).tolist()]
        for transform in self.transforms:
            tables.append(uniforms(key(transform.name, self.seed, epoch), positions, transform.draws).tolist())
        return list(zip(*tables, strict=True))

    def _flip_and_crop_draws(self, epoch: int, positions: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
        """Return float64 [N, count]: the flip, the crop's top and left, and then its tries at a size."""
        draws = uniforms(key("crop", self.seed, epoch), positions, count)
        if self.config.alternate_flip:  # a sample draws once, and each epoch moves that to the other half of [0, 1)
            draws[:, :1] = (uniforms(key("alternate flip", self.seed), indices, 1) + epoch % 2 / 2) % 1
        return draws

    def open(self, images: Sequence[Stored]) -> list[Picture]:
        """Open a sample's images far enough to know their shapes. Raise `BadImage` if one is unreadable."""
        return [open_picture(image, self.channels // len(images), self.config.pixel_range) for image in images]

    def render(self, images: Sequence[Stored], draws: Draws, out: np.ndarray) -> None:
        """Write one sample into `out`. Raise `BadImage` if it cannot be decoded.

        Args:
            images: The sample's images, usually one. Several are stacked along the channels, and change alike.
            draws: This sample's item of what `draw` returns.
            out: A contiguous uint8 [H, W, C]. Its shape sets the size.
        """
        self.render_rows([self.open(images)], [draws], out[np.newaxis])

    def render_rows(self, samples: Sequence[list[Picture]], draws: Sequence[Draws], out: np.ndarray) -> None:
        """Do as `render` for several samples that `open` gave, which is faster. `out` is uint8 [N, H, W, C]."""
        crop = self._resized_crops if self._augment == "resized-crop" else self._fitted_crops
        rows = crop(samples, [own[0][1:] for own in draws], out)
        for row, (flip_and_crop, *transform_draws) in zip(rows, draws, strict=True):
            is_flipped = flip_and_crop[0] < self._flip_chance
            if is_flipped or self.transforms:
                self._flip_and_transform(row, is_flipped, transform_draws)

    def _flip_and_transform(self, row: np.ndarray, is_flipped: bool, draws: list[list[float]]) -> None:
        """Change uint8 [H, W, C] in place."""
        for group in self._colour_groups:
            pixels = np.ascontiguousarray(row[..., group])
            if is_flipped:
                kernels.mirror_in_place(pixels)
            image = Image(pixels)
            for transform, own_draws in zip(self.transforms, draws, strict=True):
                image = transform.apply(image, own_draws, self.fill[group].tolist())
            row[..., group] = image.pixels()  # NumPy copies nothing if they are there already

    def _resized_crops(
        self, samples: Sequence[list[Picture]], draws: list[list[float]], out: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Fill and yield each row of `out`, with a random part of its sample: the same of each picture in a stack."""
        config = self.config
        firsts, *others = zip(*samples, strict=True)
        shapes = [picture.shape for picture in firsts]
        boxes = [
            geometry.random_box(shape[0], shape[1], config.crop_scale, config.crop_ratio, own)
            for shape, own in zip(shapes, draws, strict=True)
        ]
        if not others:
            return geometry.resized_crops(firsts, boxes, config.interpolation, out)
        layers = []
        for pictures in (firsts, *others):
            same_parts = list(map(geometry.rescaled_box, boxes, shapes, [picture.shape for picture in pictures]))
            layer = np.empty((*out.shape[:3], pictures[0].shape[2]), np.uint8)
            layers.append(geometry.resized_crops(pictures, same_parts, config.interpolation, layer))
        return (np.concatenate(crops, axis=2, out=row) for row, *crops in zip(out, *layers, strict=True))

    def _fitted_crops(
        self, samples: Sequence[list[Picture]], draws: list[list[float]], out: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Fill and yield each row of `out`, with its whole sample fitted to the size, or with a padded crop of that."""
        for pictures, own_draws, row in zip(samples, draws, out, strict=True):
            for number, picture in enumerate(pictures):
                pixels = pixels_of(picture, temporary=True)
                if self.user_transform is not None:
                    pixels = self._apply_user_transform(self.user_transform, pixels, own_draws[0])
                channels = slice(number * pixels.shape[2], (number + 1) * pixels.shape[2])
                pixels = geometry.fit(
                    pixels,
                    (row.shape[0], row.shape[1]),
                    crop_pct=self._crop_pct,
                    mode=self.config.crop_mode,
                    interpolation=self.config.interpolation,
                    fill=self.fill[channels],
                )
                if self._padding:
                    pixels = geometry.padded_crop(pixels, self._padding, own_draws)
                row[..., channels] = pixels
            yield row

    def _apply_user_transform(self, transform: UserTransform, pixels: np.ndarray, draw: float) -> np.ndarray:
        """Run the user's transform on uint8 [H, W, C]. It may change the size, and the channels are kept.

        One of Albumentations gets the array. Any other gets a Pillow image if that is grey or RGB, and otherwise a
        uint8 [C, H, W] tensor. The generators are seeded from `draw`, so it does the same in every worker, and to each
        image of a stack.
        """
        channels = pixels.shape[2]
        seed_global_rng(int(draw * 2**53) << 11)  # the draw's 53 bits, as the high bits of 64
        albumentations.seed_like_global_rng(self._own_generators)
        if albumentations.is_transform(transform):
            transformed = transform(image=pixels.copy())["image"]
        else:
            image = to_pillow(pixels) if channels in (1, 3) else geometry.as_tensor(pixels.copy())[0]
            transformed = transform(image)
        result = as_stored(transformed, channels)
        if isinstance(result, np.ndarray) and bit_depth.needs_range(result):  # --pixel-range came before the transform
            raise UserError(f"Your transform's result cannot be used. {bit_depth.not_an_image(result)}")
        return decode(result, channels)

    def only_moves_pixels(self, shape: Sequence[int], size: Size) -> bool:
        """Return whether `render_batch` gives what `render` would, for images of `shape`, [H, W, C]."""
        if self.transforms or self.user_transform is not None:
            return False
        if self._augment == "resized-crop" or self._crop_pct != 1:
            return False
        return tuple(shape) == (*size, self.channels)

    def render_batch(self, pixels: torch.Tensor, local_batch: LocalBatch) -> torch.Tensor:
        """Render a whole batch at once, where `only_moves_pixels` allows it.

        Args:
            pixels: The whole data set, uint8 [samples, H, W, C], on any device.
            local_batch: The samples to take from it.

        Returns:
            uint8 [N, H, W, C], on the same device.
        """
        draws = self._flip_and_crop_draws(local_batch.epoch, local_batch.positions, local_batch.indices, 3)
        flipped = np.flatnonzero(draws[:, 0] < self._flip_chance)
        offsets = (draws[:, 1:].T * (2 * self._padding + 1)).astype(np.int64)
        return crop_and_flip(pixels, local_batch.indices, padding=self._padding, offsets=offsets, flipped=flipped)


class Transform(NamedTuple):
    """One random transform of an image."""

    name: str  # keys its stream of draws, so that turning one transform on does not change the others
    draws: int  # how many it takes for each sample
    apply: Callable[[Image, Sequence[float], Colour], Image]  # takes the image, its draws and the mean colour


def transforms_for(config: ImageConfig) -> list[Transform]:
    """Return the transforms that `config` turns on, in the order in which they apply."""
    transforms = []
    if config.vflip:
        transforms.append(Transform("vflip", 1, _vertical_flip))
    if config.rot90:
        transforms.append(Transform("rot90", 1, _quarter_turns))
    if config.policy != "none":
        transforms.append(_policy(config))
    if config.color_jitter:
        strengths = config.color_jitter
        if len(strengths) == 1:  # one strength stands for all but the hue
            strengths = strengths * 3
        transforms.append(Transform("jitter", 8, partial(_jitter, strengths=strengths)))
    if config.rotate or config.translate:
        move = partial(_rotate_and_shift, max_degrees=config.rotate, max_shift=config.translate)
        transforms.append(Transform("affine", 3, move))
    return transforms


def _vertical_flip(image: Image, draws: Sequence[float], fill: Colour) -> Image:
    if draws[0] < 0.5:
        return kernels.vertical_flip(image)
    return image


def _quarter_turns(image: Image, draws: Sequence[float], fill: Colour) -> Image:
    return kernels.rot90(image, int(draws[0] * 4))


def _policy(config: ImageConfig) -> Transform:
    if config.policy == "trivialaugment":
        return Transform("policy", policies.TRIVIALAUGMENT_DRAWS, policies.trivialaugment)
    if config.policy == "randaugment":
        apply = partial(policies.randaugment, strength=config.policy_magnitude)
        return Transform("policy", policies.RANDAUGMENT_DRAWS * config.policy_ops, apply)
    apply = partial(policies.timm_randaugment, strength=config.policy_magnitude)
    return Transform("policy", policies.TIMM_RANDAUGMENT_DRAWS * config.policy_ops, apply)


def _jitter(image: Image, draws: Sequence[float], fill: Colour, strengths: Sequence[float]) -> Image:
    """Do as torchvision's `ColorJitter`. Four draws set the amounts, and four more the order of the kernels."""
    amounts, sort_keys = draws[:4], draws[4:]
    for n in sorted(range(len(strengths)), key=lambda n: sort_keys[n]):
        if strengths[n]:
            kernel, neutral = _JITTER_KERNELS[n]
            image = kernel(image, neutral + (2 * amounts[n] - 1) * strengths[n])
    return image


def _rotate_and_shift(
    image: Image, draws: Sequence[float], fill: Colour, max_degrees: float, max_shift: float
) -> Image:
    turn, right, down = (2 * draw - 1 for draw in draws)  # each from -1 to 1
    height, width = image.base.shape[:2]
    return kernels.rotate(
        image, turn * max_degrees, fill, right=round(right * max_shift * width), down=round(down * max_shift * height)
    )
