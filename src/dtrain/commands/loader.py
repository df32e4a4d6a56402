"""`dtrain.Loader`: dtrain's data path alone, for a training loop of your own."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from dtrain.config import Config
from dtrain.data.loading import streams
from dtrain.data.loading.reading import BadSamples
from dtrain.data.sampling.sampler import Cursor, TrainSampler
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.splits import choose_split
from dtrain.data.transforms.mixing import Mix
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs import migrate
from dtrain.runs.dataset import Dataset, open_dataset
from dtrain.runs.parts import load_part
from dtrain.runs.resolve import resolve
from dtrain.runtime import resources
from dtrain.runtime.seeding import preserve_global_rng

STATE_FORMAT = 3


class Opened(NamedTuple):
    """Data that is open already, so that several loaders can share it."""

    config: Config
    dataset: Dataset
    world: World
    is_object: bool = False  # whether it is a dataset from Python, which has no name to tell its split by

    def source(self, split: str | None, preferred: Sequence[str]) -> Source:
        """The split that the user asks for, or else the first of `preferred` that the data has."""
        splits = self.dataset.splits
        if self.is_object and WHOLE in splits:
            if split not in (None, "train"):
                raise UserError(
                    f"The dataset has no {split} split. To use all of it, leave out split=. To hold a part out, "
                    "give val_fraction=."
                )
            return splits[WHOLE]
        return splits[choose_split(splits, split, self.config.data, preferred)]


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
        if isinstance(train, str):
            raise UserError(f"train must be True or False, not {train!r}. For a split, pass split={train!r}.")
        if dtype != torch.uint8 and not dtype.is_floating_point:
            raise UserError(f"dtype must be a floating-point type, or torch.uint8 for the bytes, not {dtype}.")
        transform_setting = "transform" if train else "eval_transform"
        if isinstance(transform, str):
            settings[transform_setting], transform = transform, None
        if batch_size is not None:
            settings["batch_size"] = batch_size
        if not isinstance(data, Opened):
            data = open_for_loading(data, settings, loader_world(rank, world_size, device))
        given, dataset, world = data.config, data.dataset, data.world

        source = data.source(split, preferred=["train"] if train else ["val", "test"])
        config = resolve(dataclasses.replace(given, augment=given.augment or "resized-crop"), source, dataset.task)
        if transform is None:
            with preserve_global_rng():
                transform = load_part(transform_setting, config)
        if train:
            self._stream = streams.train_stream(source, config, world, dataset.task, transform=transform, dtype=dtype)
        else:
            self._stream = streams.eval_stream(
                source, config, world, dataset.task, transform=transform, dtype=dtype, is_repeated=True
            )

        self.classes = dataset.task.class_names
        self.sampler = self._stream.sampler
        self.loss_weight = self.sampler.loss_weight
        self.mix: Mix | None = None
        self._train = train
        self._cursor = self.sampler.cursor if isinstance(self.sampler, TrainSampler) else Cursor()
        self._latest_indices = np.zeros(0, np.int64)
        self._bad_samples = BadSamples(config.max_bad_samples)
        self._source = source
        self._config = config

    @cached_property
    def _order(self) -> dict[str, Any]:
        """All that a state is valid for. It waits until it is needed, since telling data apart may download some."""
        order = _order_settings(self._config)
        if self._train:
            order["steps_per_epoch"] = len(self)
        return order | {"data": self._source.fingerprint, "content": self._source.version()}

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
            self._bad_samples.add_from(WHOLE, [batch.bad])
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
        if not isinstance(state, Mapping) or not {"format", "epoch", "step"} <= state.keys():
            raise UserError("This is not a loader's state. Pass what Loader.state_dict() returned.")
        if state["format"] > STATE_FORMAT:
            raise UserError(f"This loader state has format {state['format']}. Upgrade dtrain.")
        state = migrate.loader_state(state)
        changed = [name for name, value in self._order.items() if state.get(name, value) != value]
        if "data" in changed or "content" in changed:
            raise UserError("This state is from a loader with other data. Use the same samples and labels.")
        if "steps_per_epoch" in changed and len(changed) > 1:
            changed.remove("steps_per_epoch")  # it follows from the batch size, so naming it could mislead
        if changed:
            earlier = ", ".join(f"{name}={state[name]!r}" for name in changed)
            raise UserError(f"This state is from a loader with another {' and '.join(changed)}. Use {earlier}.")
        if self._train and state["step"] >= len(self):
            raise UserError(
                f"This state is at step {state['step']} of an epoch, and this loader's epochs have {len(self)} steps. "
                "Use the steps_per_epoch of the loader that it is from."
            )
        self._cursor.restore(state["epoch"], state["step"])

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is collected."""
        self._stream.close()


def _order_settings(config: Config) -> dict[str, Any]:
    """The settings that decide which samples a batch holds. A state is valid only where they are the same."""
    names = ["seed", "batch_size", "shuffle", "repeats", "balance_classes"]
    if config.shuffle == "lanes" and not config.balance_classes:
        names += ["lanes", "lane_window"]
    return {name: getattr(config, name) for name in names}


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
    if "drop_last" in settings:  # or it would be taken for a misspelt `drop_path`
        raise UserError("Leave out drop_last: training takes whole batches only, and evaluation takes every sample.")
    first = data[0] if isinstance(data, list) and data else data
    if isinstance(first, str | os.PathLike):
        config, own_dataset = Config(**settings, data=data), None
    else:
        config, own_dataset = Config(**settings), data
    config.check_recipe()
    return Opened(config, open_dataset(config, World(), own_dataset), world, is_object=own_dataset is not None)
