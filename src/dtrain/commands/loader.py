"""`dtrain.Loader`: dtrain's data path alone, for a training loop of your own."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from dtrain.config import Config
from dtrain.data.loading import streams
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.data.sampling.sampler import Cursor, TrainSampler
from dtrain.data.splits import pick
from dtrain.data.transforms.mixing import Mix
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import Dataset, open_dataset
from dtrain.runs.parts import load_part
from dtrain.runs.resolve import resolve
from dtrain.runtime import resources
from dtrain.runtime.seeding import preserve_global_rng

STATE_FORMAT = 1


class Opened(NamedTuple):
    """Data that is open already, so that several loaders can share it."""

    config: Config
    dataset: Dataset
    world: World


class Loader:
    """Yields this rank's `(images, labels)` of each global batch, normalised and on the device.

    Iterating starts where the loader stands: at a loaded state, after `set_epoch`, or after the last batch that it
    gave. A finished epoch leads on to the next. In evaluation, each pass covers this rank's whole part of the split.

    Args:
        data: Anything that `--data` takes, or a map-style dataset of `(image, label)`.
        batch_size: The global batch, over all ranks.
        train: True gives a shuffle, a random resized crop and a flip. False gives the evaluation transform and every
            sample once, so `len()` may differ between ranks.
        split: The split to take. The default is `train`, or in evaluation `val`.
        rank: This rank. The default comes from the process group.
        world_size: The number of ranks. The default comes from the process group.
        device: The default is the current GPU, if there is one.
        dtype: Of the images. `torch.uint8` gives the bytes, neither normalised nor mixed.
        transform: Your own, from Pillow image to image, in place of the crop and the flip.
        **settings: Flags' names, such as `image_size`, `seed`, `workers` or `mixup`.

    Attributes:
        classes: The name of each class.
        sampler: In training, a `DistributedSampler`. Its `set_epoch` is the same as the loader's.
        loss_weight: Multiply this rank's mean loss by it, and DDP's average is the mean over the global batch, even
            if the ranks' parts differ in size.
        mix: The latest batch's Mixup or CutMix parameters, `weight` and `boxes`. Sample i is mixed with sample i ^ 1.

    Example:
        loader = dtrain.Loader("photos/train", batch_size=256, image_size=224)
        for epoch in range(10):
            loader.set_epoch(epoch)
            for images, labels in loader:
                loss = criterion(model(images), labels) * loader.loss_weight
    """

    batch_sampler = None  # Lightning reads it from any loader that has a `sampler`

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        train: bool = True,
        *,
        split: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
        transform: Any = None,
        **settings: Any,
    ) -> None:
        transform_setting = "transform" if train else "eval_transform"
        if isinstance(transform, str):
            settings[transform_setting], transform = transform, None
        if batch_size is not None:
            settings["batch_size"] = batch_size
        if not isinstance(data, Opened):
            data = open_for_loading(data, settings, loader_world(rank, world_size, device))
        given, dataset, world = data

        preferred = ["train"] if train else ["val", "test"]
        source = pick(dataset.splits, split, *preferred)
        config = resolve(dataclasses.replace(given, augment=given.augment or "resized-crop"), source, dataset.task)
        if transform is None:
            with preserve_global_rng():
                transform = load_part(transform_setting, config)
        make_stream = streams.train_stream if train else streams.eval_stream
        self._stream = make_stream(source, config, world, dataset.task, transform=transform, dtype=dtype)

        self.classes = dataset.task.class_names
        self.sampler = self._stream.sampler
        self.loss_weight = self.sampler.loss_weight
        self.mix: Mix | None = None
        self._train = train
        self._cursor = self.sampler.cursor if isinstance(self.sampler, TrainSampler) else Cursor()
        self._latest_indices = np.zeros(0, np.int64)
        self._bad_samples = BadSamples(config.max_bad_samples)
        # A state is valid only for a loader that gives the same batches.
        self._order = {name: getattr(config, name) for name in ("seed", "batch_size", "shuffle")}
        self._order["data"] = source.fingerprint

    def __len__(self) -> int:
        """The batches of one epoch."""
        return self.sampler.steps

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        cursor = self._cursor
        if not self._train:
            cursor.restore(0, 0)
        elif cursor.step == len(self):
            self.set_epoch(cursor.epoch + 1)
        while cursor.step < len(self):
            batch = self._stream.get(cursor.epoch * len(self) + cursor.step)
            cursor.step += 1
            self._bad_samples.add([batch.bad])
            self._latest_indices = batch.indices
            self.mix = batch.mix
            if len(batch.labels):  # in evaluation, every image of a batch may have been unreadable
                yield batch.images, batch.labels

    @property
    def keys(self) -> list[str]:
        """The name of each sample of the latest batch, such as its path in the data set."""
        return [self._stream.source.key(index) for index in self._latest_indices.tolist()]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A state that was just loaded for that same epoch keeps its place."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands. It is the same on every rank, and valid on any number of them."""
        epoch, step = 0, 0
        if self._train:
            epoch, step = divmod(self._cursor.epoch * len(self) + self._cursor.step, len(self))
        return {"format": STATE_FORMAT, "epoch": epoch, "step": step, **self._order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was taken. A state of other data, or of another order, is refused."""
        if state["format"] > STATE_FORMAT:
            raise UserError(f"This loader state has format {state['format']}. Upgrade dtrain.")
        changed = [name for name, value in self._order.items() if state[name] != value]
        if changed:
            raise UserError(f"This state is from a loader with another {' and '.join(changed)}. Use the same.")
        self._cursor.restore(state["epoch"], state["step"])

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is collected."""
        self._stream.close()


def loader_world(rank: int | None, world_size: int | None, device: str | torch.device | None) -> World:
    """A loader's place among the ranks. It uses no collective, so one rank may build a loader alone."""
    if world_size is None:
        world_size = dist.get_world_size() if dist.is_initialized() else 1
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() and world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise UserError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.")
    if device is None:
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else "cpu"
    on_node = min(world_size, int(os.environ.get("LOCAL_WORLD_SIZE", world_size)))
    return World(
        rank=rank,
        size=world_size,
        local_rank=rank % on_node,
        local_size=on_node,
        device=torch.device(device),
        cores=resources.cores(on_node, on_node),
    )


def open_for_loading(data: Any, settings: dict[str, Any], world: World) -> Opened:
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, str | os.PathLike):
        config, own_dataset = Config(**settings, data=data), None
    else:
        config, own_dataset = Config(**settings), data
    return Opened(config, open_dataset(config, World(), own_dataset), world)
