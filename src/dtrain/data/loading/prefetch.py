"""The last stage: copy to the device, erase, normalise and mix, on a side stream and a batch ahead."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

from dtrain.data.loading.batch_loader import BatchLoader, Raw
from dtrain.data.transforms import mixing


class Batch(NamedTuple):
    images: torch.Tensor  # [N, C, H, W], channels last
    labels: torch.Tensor  # int64 [N]; float32 [N] in regression
    mix: mixing.Mix | None
    indices: np.ndarray
    bad: dict[str, str]


class Prefetcher:
    """With `dtype` uint8 the images are neither normalised nor mixed. `num_classes` is None in regression."""

    def __init__(self, feed: BatchLoader, device: torch.device, dtype: torch.dtype, num_classes: int | None) -> None:
        self.loader, self.sampler, self.source = feed, feed.sampler, feed.source
        self._device, self._dtype, self._num_classes = device, dtype, num_classes
        config = feed.pipeline.config
        mean, std = torch.tensor(config.mean), torch.tensor(config.std)
        self._scale, self._shift = (1 / (255 * std)).to(device), (-mean / std).to(device)
        self._fill = torch.from_numpy(feed.pipeline.fill).view(-1, 1, 1).to(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staged: dict[int, Batch] = {}

    def get(self, step: int) -> Batch:
        batch = self._staged.get(step) or self._stage(step)
        self._staged = {}
        if self._stream is not None:
            main = torch.cuda.current_stream(self._device)
            main.wait_stream(self._stream)
            for tensor in (batch.images, batch.labels, *(batch.mix or ())):
                tensor.record_stream(main)  # or its memory is reused while the step still reads it
            if (following := self.sampler.after(step)) is not None and self.loader.ready(following):
                self._staged = {following: self._stage(following)}
        return batch

    def _stage(self, step: int) -> Batch:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            raw = self.loader.get(step)
            images, mix = self._move(raw.pixels).permute(0, 3, 1, 2), None
            pipeline, size = self.loader.pipeline, (images.shape[2], images.shape[3])
            if pipeline.train:
                for boxes in mixing.erase_boxes(pipeline.config, pipeline.seed, raw.share, size):
                    erased = mixing.inside(self._move(torch.from_numpy(boxes)), *size)
                    torch.where(erased, self._fill, images, out=images)
                if mixing.group_size(pipeline.config) > 1:
                    drawn = mixing.draw_mix(pipeline.config, pipeline.seed, raw.share, size)
                    mix = mixing.Mix(*map(self._move, drawn))
            if self._dtype != torch.uint8:
                images = self._normalise(images)
                images = (mixing.mix_images(images, mix) if mix else images).to(self._dtype)
            return Batch(images, self._move(self._labels(raw)), mix, raw.share.indices, raw.bad)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, non_blocking=True)

    def _normalise(self, images: torch.Tensor) -> torch.Tensor:
        # A whole row at a time: broadcasting over three interleaved channels is not vectorised.
        count, channels, height, width = images.shape
        rows = images.permute(0, 2, 3, 1).reshape(count, height, width * channels).float()
        torch.addcmul(self._shift.repeat(width), rows, self._scale.repeat(width), out=rows)
        return rows.view(count, height, width, channels).permute(0, 3, 1, 2)

    def _labels(self, raw: Raw) -> torch.Tensor:
        if self._num_classes is None:
            return torch.from_numpy(raw.labels.astype(np.float32))
        labels = raw.labels.astype(np.int64)
        # On a GPU such a label is a device-side assert that names nothing.
        if (wrong := (labels != raw.labels) | (labels < 0) | (labels >= self._num_classes)).any():
            row = int(wrong.argmax())
            raise self.source.beyond_head(raw.share.indices[row], raw.labels[row], self._num_classes)
        return torch.from_numpy(labels)
