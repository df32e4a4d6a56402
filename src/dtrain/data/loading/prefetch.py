"""The last stage of loading: copy to the device, then erase, normalise and mix there.

Pixels stay uint8 until here, so the copy is a quarter of the size that floats would be. On a GPU all this runs on a
side stream, one batch ahead of the training step.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import torch

from dtrain.data.loading.batch_loader import BatchLoader
from dtrain.data.loading.reading import Unreadable
from dtrain.data.loading.workers import BufferPool
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.transforms import mixing
from dtrain.errors import UserError


class Batch(NamedTuple):
    """One rank's part of a batch."""

    images: torch.Tensor  # [N, C, H, W], channels last, on the device
    labels: torch.Tensor  # on the device
    mix: mixing.Mix | None
    indices: np.ndarray  # the samples' indices in their source
    bad: dict[int, Unreadable]  # the unreadable samples that were met, by their indices


class LabelRules(Protocol):
    """What the loader must know of labels. A run's task answers it."""

    @property
    def label_dtype(self) -> torch.dtype: ...

    def find_bad_label(self, labels: np.ndarray) -> tuple[int, str] | None: ...


class AnyLabels:
    """The rules for data whose labels are not going to be used."""

    label_dtype = torch.float32

    def find_bad_label(self, labels: np.ndarray) -> None:
        return None


class Prefetcher:
    """`get(step)` gives a batch on the device. With `dtype` uint8, its images are neither normalised nor mixed.

    `cache` says, for the lines that open a run, which cache the loader reads through.
    """

    def __init__(
        self,
        loader: BatchLoader,
        device: torch.device,
        dtype: torch.dtype,
        label_rules: LabelRules,
        cache: str = "none",
    ) -> None:
        self.cache = cache
        self.loader = loader
        self.sampler = loader.sampler
        self.source = loader.source
        self._pipeline = loader.pipeline
        self._device = device
        self._dtype = dtype
        self._label_rules = label_rules
        mean, std = torch.tensor(self._pipeline.config.mean), torch.tensor(self._pipeline.config.std)
        self._scale = (1 / (255 * std)).to(device)
        self._shift = (-mean / std).to(device)
        self._mean_colour = torch.from_numpy(self._pipeline.fill).view(-1, 1, 1).to(device)
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._host_buffers = BufferPool()
        self._staged: dict[int, Batch] = {}

    def get(self, step: int) -> Batch:
        batch = self._staged.get(step) or self._stage(step)
        self._staged = {}
        if self._side_stream is not None:
            main_stream = torch.cuda.current_stream(self._device)
            main_stream.wait_stream(self._side_stream)
            for tensor in (batch.images, batch.labels, *(batch.mix or ())):
                tensor.record_stream(main_stream)  # or its memory could be reused while the step still reads it
            following = self.sampler.after(step)
            if following is not None and self.loader.ready(following):
                self._staged = {following: self._stage(following)}
        return batch

    def wait(self, step: int, seconds: float) -> bool:
        """Wait for the workers and the downloads of `step`, but no longer than `seconds`. Return whether they are done.

        A caller that must stay able to stop calls this until it returns True, and then `get`, which raises any error.
        """
        return step in self._staged or self.loader.wait(step, seconds)

    def close(self) -> None:
        """Stop the workers. It does not wait for a download."""
        self.loader.close()

    def _stage(self, step: int) -> Batch:
        with torch.cuda.stream(self._side_stream) if self._side_stream else nullcontext():
            raw = self.loader.get(step)
            images = self._to_device(raw.pixels).permute(0, 3, 1, 2)
            mix = None
            if self._pipeline.train:
                self._erase(images, raw.local_batch)
                mix = self._draw_mix(images, raw.local_batch)
            if self._dtype != torch.uint8:
                images = self._normalise(images)
                if mix:
                    images = mixing.mix_images(images, mix, out=self._empty_floats(images.permute(0, 2, 3, 1).shape))
                images = images.to(self._dtype)
            labels = self._to_device(self._checked_labels(raw.labels, raw.local_batch.indices))
            return Batch(images, labels, mix, raw.local_batch.indices, raw.bad)

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, non_blocking=True)

    def _empty_floats(self, shape: Sequence[int]) -> torch.Tensor:
        if self._device.type == "cpu":  # torch reuses a GPU's memory by itself, but not the host's
            return self._host_buffers.empty(shape, torch.float32)
        return torch.empty(shape, dtype=torch.float32, device=self._device)

    def _erase(self, images: torch.Tensor, local_batch: LocalBatch) -> None:
        """Cutout and random erasing, in place."""
        config = self._pipeline.config
        if not (config.cutout or config.random_erase):
            return
        size = (images.shape[2], images.shape[3])
        for boxes in mixing.erase_boxes(config, self._pipeline.seed, local_batch, size):
            erased = mixing.inside(self._to_device(torch.from_numpy(boxes)), *size)
            torch.where(erased, self._mean_colour, images, out=images)

    def _draw_mix(self, images: torch.Tensor, local_batch: LocalBatch) -> mixing.Mix | None:
        config = self._pipeline.config
        if not (config.mixup or config.cutmix):
            return None
        mix = mixing.draw_mix(config, self._pipeline.seed, local_batch, (images.shape[2], images.shape[3]))
        return mixing.Mix(self._to_device(mix.weight), self._to_device(mix.boxes))

    def _normalise(self, images: torch.Tensor) -> torch.Tensor:
        # It works on whole rows, because broadcasting over three interleaved channels is not vectorised.
        count, channels, height, width = images.shape
        rows = self._empty_floats((count, height, width * channels))
        rows.copy_(images.permute(0, 2, 3, 1).reshape(rows.shape))
        torch.addcmul(self._shift.repeat(width), rows, self._scale.repeat(width), out=rows)
        return rows.view(count, height, width, channels).permute(0, 3, 1, 2)

    def _checked_labels(self, labels: np.ndarray, indices: np.ndarray) -> torch.Tensor:
        """Some sources learn a label only as they read its sample, so this is the first chance to check it."""
        bad_label = self._label_rules.find_bad_label(labels)
        if bad_label:
            row, problem = bad_label
            raise UserError(f"{self.source.describe(indices[row])} {problem}")
        return torch.tensor(labels, dtype=self._label_rules.label_dtype)
