"""From a sample and its position to the uint8 image that the model gets."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dtrain.config import ImageConfig
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.transforms import geometry
from dtrain.data.transforms.augmentations import transforms_for
from dtrain.data.transforms.decode import Picture, Stored, as_pixels, open_picture, pixels_of, to_pillow
from dtrain.runtime.seeding import key, seed_global_rng, uniforms

Size = tuple[int, int]


class Pipeline:
    """Holds no state, so any worker gives the same bytes. `config` must be resolved."""

    def __init__(self, config: ImageConfig, seed: int, train: bool, transform: Callable[[Any], Any] | None):
        assert config.mean and config.interpolation and config.crop_pct and config.crop_mode
        self.config, self.seed, self.train, self.user_transform = config, seed, train, transform
        self.channels = len(config.mean)
        self.fill = np.rint(np.array(config.mean) * 255).astype(np.uint8)
        self._interpolation, self._crop_mode = config.interpolation, config.crop_mode
        self._augment = config.augment if train and not transform else "none"
        self._crop_pct = 1.0 if self._augment == "padded-crop" or transform else config.crop_pct
        self._padding = config.crop_padding if self._augment == "padded-crop" else 0
        self._flip_chance = 0.5 if train and config.flip and not transform else 0
        self._colours = 1 if self.channels % 3 else 3
        mean = torch.from_numpy(self.fill).view(-1, self._colours, 1, 1)
        self.transforms = transforms_for(config, mean) if train else []

    def draw(self, epoch: int, positions: np.ndarray) -> list[tuple[list[float], ...]]:
        """For each position: the draws for the flip and crop, then those of each effect."""
        streams = [("crop", 1 + geometry.CROP_DRAWS)] + [(effect.name, effect.draws) for effect in self.transforms]
        tables = [uniforms(key(name, self.seed, epoch), positions, count).tolist() for name, count in streams]
        return list(zip(*tables, strict=True))

    def render(self, images: Sequence[Stored], draws: Sequence[list[float]], out: np.ndarray) -> None:
        """Write one sample, whose images are stacked along the channels, into `out`, [H, W, C]."""
        flip, *crop = draws[0]
        size, channels = (out.shape[0], out.shape[1]), self.channels // len(images)
        pictures = [open_picture(image, channels) for image in images]
        if self._augment == "resized-crop":
            shape = pictures[0].shape
            box = geometry.random_box(shape[0], shape[1], self.config.crop_scale, self.config.crop_ratio, crop)
            boxes = [box] + [geometry.rescaled_box(box, shape, other.shape) for other in pictures[1:]]
            parts = [
                geometry.resized_crop(*pair, size, self._interpolation) for pair in zip(pictures, boxes, strict=True)
            ]
        else:
            parts = [self._whole(picture, size, crop, n * channels) for n, picture in enumerate(pictures)]
        x = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if flip < self._flip_chance:
            x = x.flip(3)
        for effect, own in zip(self.transforms, draws[1:], strict=True):
            x = effect.apply(x.reshape(-1, self._colours, *size), own).reshape(1, -1, *size)
        out[...] = x.numpy()[0].transpose(1, 2, 0)

    def _whole(self, picture: Picture, size: Size, crop: list[float], first_channel: int) -> torch.Tensor:
        pixels = pixels_of(picture)
        channels = pixels.shape[2]
        if self.user_transform:
            seed_global_rng(int(crop[0] * 2**53) << 11)  # the same for each image of a stack
            given = to_pillow(pixels) if channels in (1, 3) else geometry.as_tensor(pixels.copy())[0]
            pixels = pixels_of(open_picture(as_pixels(self.user_transform(given)), channels))
        fill = self.fill[first_channel : first_channel + channels]
        pixels = geometry.fit(pixels, size, self._crop_pct, self._crop_mode, self._interpolation, fill)
        if pad := self._padding:
            padded = np.zeros((size[0] + 2 * pad, size[1] + 2 * pad, channels), np.uint8)
            padded[pad:-pad, pad:-pad] = pixels
            top, left = (int(draw * (2 * pad + 1)) for draw in crop[:2])
            pixels = padded[top : top + size[0], left : left + size[1]]
        return geometry.as_tensor(np.ascontiguousarray(pixels))

    def only_moves_pixels(self, shape: Sequence[int], size: Size) -> bool:
        """Whether `render_batch` gives what `render` would, for images of this [H, W, C]."""
        resamples = self._augment == "resized-crop" or self._crop_pct != 1
        return tuple(shape) == (*size, self.channels) and not (resamples or self.transforms or self.user_transform)

    def render_batch(self, pixels: torch.Tensor, share: LocalBatch) -> torch.Tensor:
        """Gather, pad, crop and flip a whole share at once, wherever `pixels`, [N, H, W, C], lives."""
        # The same indexing serves both. On the host it is numpy's, which copies whole rows where torch goes
        # byte by byte, and has no thread pool to wait for when the cores are busy.
        on_host = pixels.device.type == "cpu"

        def indexable(tensor: torch.Tensor) -> Any:
            return tensor.numpy() if on_host else tensor

        def index(array: np.ndarray) -> Any:
            return array if on_host else torch.from_numpy(array).to(pixels.device, non_blocking=True)

        draws = uniforms(key("crop", self.seed, share.epoch), share.positions, 3)
        batch = indexable(pixels)[index(share.indices)]
        count, height, width, channels = batch.shape
        if pad := self._padding:
            shape = (count, height + 2 * pad, width + 2 * pad, channels)
            padded = torch.from_numpy(np.zeros(shape, np.uint8)) if on_host else pixels.new_zeros(shape)
            indexable(padded)[:, pad:-pad, pad:-pad] = batch
            crops = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
            top, left = (draws[:, 1:].T * (2 * pad + 1)).astype(np.int64)
            batch = indexable(crops)[index(np.arange(count)), index(top), index(left)]
        chosen = index(np.flatnonzero(draws[:, 0] < self._flip_chance))
        if on_host:
            batch = np.ascontiguousarray(batch)
            whole_pixels = batch.view(f"V{channels}")
            whole_pixels[chosen] = whole_pixels[chosen, :, ::-1]
        else:
            batch[chosen] = batch[chosen].flip(2)
        return torch.as_tensor(batch)
