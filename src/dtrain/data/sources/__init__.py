"""Working out what `--data` names, and opening it as sources, one for each split."""

import os
from pathlib import Path
from typing import Any

from dtrain.config import DataConfig
from dtrain.data.sources import beton, folder, generated, manifest, named, shards, user
from dtrain.data.sources.base import WHOLE, Source
from dtrain.distributed.world import World
from dtrain.errors import UserError, did_you_mean
from dtrain.runtime import user_code

GENERATED = {"shapes": generated.shapes, "fake": generated.fake}


def open_source(given: Any, flag: str, config: DataConfig, world: World, labelled: bool = True) -> dict[str, Source]:
    """`given` is a flag's text or a user's dataset. A source without splits has the one key WHOLE."""
    if not isinstance(given, str):
        return user.open_datasets(given, "the dataset")
    if user_code.split_reference(given):
        return user.open_datasets(user.call_for_datasets(given, flag, config.seed), given)
    if _is_name(given):
        name, _, place = given.partition(":")
        return GENERATED[name]() if name in GENERATED else named.open_named(name, place)
    if shards.names_shards(given):
        return shards.open_shards(given, config, world, labelled)
    path = Path(given).expanduser()
    if os.path.isdir(path):
        if labelled:
            return folder.open_folder(path, config.cache_dir)
        return {WHOLE: folder.unlabelled_folder(path, config.cache_dir)}
    if os.path.isfile(path):
        if path.suffix.lower() == ".beton":
            return {WHOLE: beton.Beton(path)}
        return manifest.open_manifest(path, config, labelled)
    beside = [str(path.with_name(name)) for name in os.listdir(path.parent)] if os.path.isdir(path.parent) else []
    hint = did_you_mean(given, [*GENERATED, *named.NAMED]) or did_you_mean(str(path), beside[:1000])
    raise UserError(f"{flag} {given}: there is no such folder, file or dataset.{hint}")


def _is_name(given: str) -> bool:
    """A folder of the same name wins, unless it is torchvision's own download, or has no images."""
    name = given.partition(":")[0]
    if name not in GENERATED and name not in named.NAMED:
        return False
    downloads = {"cifar-10-batches-py", "cifar-100-python", "MNIST", "FashionMNIST"}
    return not os.path.isdir(given) or bool(downloads & set(os.listdir(given)))


def absolute(given: str) -> str:
    """The same source, named so that it opens from any working directory."""
    if reference := user_code.split_reference(given):
        return f"{reference[0]}:{reference[1]}"
    if _is_name(given):
        name, _, place = given.partition(":")
        return f"{name}:{Path(place).expanduser().absolute()}" if place else name
    if not os.path.exists(os.path.expanduser(given)) and not shards.names_shards(given):
        return given
    parts = shards.parts_of(given)
    return "::".join(part if shards.is_remote(part) else os.path.abspath(os.path.expanduser(part)) for part in parts)
