"""dtrain's data path alone, for a loop of your own."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from dtrain.config import Config
from dtrain.data.image_defaults import resolve_images
from dtrain.data.loading import streams
from dtrain.data.loading.bad_samples import BadSamples
from dtrain.data.splits import Splits, open_splits
from dtrain.data.transforms.mixing import Mix
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime import resources

STATE_FORMAT = 1


class Opened(NamedTuple):
    config: Config
    splits: Splits
    world: World


class Loader:
    """Yields this rank's `(images, labels)` of each global batch, on the device.

    `data` is anything that `--data` takes, or a dataset. Other keywords are the flags' names. Iterating
    starts where the loader stands: at a loaded state, after `set_epoch`, or after the last batch that
    it gave. A finished epoch leads on to the next. In evaluation each pass covers the whole split.
    """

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
        if isinstance(transform, str):
            settings["transform" if train else "eval_transform"], transform = transform, None
        if batch_size is not None:
            settings["batch_size"] = batch_size
        opened = data if isinstance(data, Opened) else open_for_loading(data, settings, rank, world_size, device)
        config, splits, world = opened
        source = splits.pick(split, *(("train",) if train else ("val", "test")))
        config = dataclasses.replace(config, augment=config.augment or "resized-crop")
        config = resolve_images(config, source, {})
        build = streams.train_stream if train else streams.eval_stream
        self._stream = build(source, config, world, splits.num_classes, dtype=dtype, transform=transform)
        self._train, self._epoch, self._step = train, 0, 0
        self._loaded: tuple[int, int] | None = None
        self._bad = BadSamples(config.max_bad_samples)
        self._order = {name: getattr(config, name) for name in ("seed", "batch_size", "shuffle")}
        self._order["data"] = source.fingerprint
        self.classes = splits.class_names
        self.sampler = self._stream.sampler
        #: Multiply this rank's mean loss by it, and DDP's average is the mean over the global batch.
        self.loss_weight = self.sampler.loss_weight
        #: The latest batch's Mixup or CutMix parameters.
        self.mix: Mix | None = None

    def __len__(self) -> int:
        return self.sampler.steps

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if not self._train:
            self._step = 0
        elif self._step == len(self):
            self.set_epoch(self._epoch + 1)
        while self._step < len(self):
            batch = self._stream.get(self._train * self._epoch * len(self) + self._step)
            self._bad.add([batch.bad])
            self._step, self.mix = self._step + 1, batch.mix
            if len(batch.labels):
                yield batch.images, batch.labels

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A state just loaded for that same epoch keeps its place."""
        if (epoch, self._step) != self._loaded:
            self._step = 0
        self._epoch, self._loaded = epoch, None

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank, and valid on any number of them."""
        epoch, step = divmod(self._epoch * len(self) + self._step, len(self)) if self._train else (0, 0)
        return {"format": STATE_FORMAT, "epoch": epoch, "step": step, **self._order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["format"] > STATE_FORMAT:
            raise UserError(f"This loader state has format {state['format']}. Upgrade dtrain.")
        if changed := [name for name, value in self._order.items() if state[name] != value]:
            raise UserError(f"This state is from a loader with another {' and '.join(changed)}. Use the same.")
        self._epoch, self._step = self._loaded = state["epoch"], state["step"]

    def close(self) -> None:
        """Stop the workers now, rather than when the loader is collected."""
        self._stream.loader.close()


def open_for_loading(
    data: Any, settings: dict[str, Any], rank: int | None, world_size: int | None, device: str | torch.device | None
) -> Opened:
    """No collective is used, so one rank may build a loader alone."""
    grouped = dist.is_initialized()
    world_size = world_size if world_size is not None else dist.get_world_size() if grouped else 1
    rank = rank if rank is not None else dist.get_rank() if grouped and world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise UserError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.")
    if device is None:
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else "cpu"
    on_node = min(world_size, int(os.environ.get("LOCAL_WORLD_SIZE", world_size)))
    world = World(rank, world_size, rank % on_node, on_node, torch.device(device), resources.cores(on_node, on_node))
    named = isinstance(data, str | os.PathLike) or (isinstance(data, list) and isinstance(data[0], str | os.PathLike))
    config = Config(**settings, **({"data": data} if named else {}))
    return Opened(config, open_splits(config, World(), None if named else data), world)
