"""Datasets by name: `--data cifar10`, `--data cifar10:FOLDER`, or one of generated.py.

torchvision downloads CIFAR and the MNISTs. They are read here, because torchvision's CIFAR reader would run whatever a
pickle holds.
"""

import os
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets

from dtrain.data.index.formats import Request
from dtrain.data.sources import generated
from dtrain.data.sources.arrays import ArraySource
from dtrain.data.sources.base import Source
from dtrain.data.sources.named.cifar import read_cifar
from dtrain.data.sources.named.mnist import read_mnist
from dtrain.errors import UserError
from dtrain.runtime.files import locked
from dtrain.runtime.logs import log, slow_call

# For each split: uint8 pixels [N, H, W, C], labels [N], and the class names.
Arrays = dict[str, tuple[np.ndarray, np.ndarray, list[str]]]

_DOWNLOADING = ".fetching"  # this file is in the dataset's folder while some process downloads and unpacks it
_TORCHVISION_FOLDERS = {"cifar-10-batches-py", "cifar-100-python", "MNIST", "FashionMNIST"}


@dataclass(frozen=True)
class NamedDataset:
    """A dataset that torchvision can download.

    Attributes:
        torchvision_class: Downloads it, and knows its files' names.
        read: Takes that class and a folder. Raises `FileNotFoundError` if the dataset is not there.
        defaults: Settings that suit it.
    """

    torchvision_class: Any
    read: Callable[[Any, Path], Arrays]
    defaults: dict[str, Any]


NAMED = {
    "cifar10": NamedDataset(
        datasets.CIFAR10, read_cifar, {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2470, 0.2435, 0.2616)}
    ),
    "cifar100": NamedDataset(
        datasets.CIFAR100, read_cifar, {"mean": (0.5071, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2762)}
    ),
    "mnist": NamedDataset(datasets.MNIST, read_mnist, {"mean": (0.1307,), "std": (0.3081,), "flip": False}),
    "fashion-mnist": NamedDataset(datasets.FashionMNIST, read_mnist, {"mean": (0.2860,), "std": (0.3530,)}),
}


def index(request: Request) -> dict[str, Source]:
    """The splits of the dataset that `request` names, or {} if it names a folder of the user's own."""
    if is_name_among(request.text, generated.GENERATED):
        return generated.GENERATED[request.text.partition(":")[0]]()
    return open_named(request.text) if is_name_among(request.text, NAMED) else {}


def is_name_among(text: str, names: Container[str]) -> bool:
    """Whether `text` is `NAME` or `NAME:FOLDER` for one of `names`.

    A user's folder that is called `mnist` wins over the name, unless it holds torchvision's own download.
    """
    if text.partition(":")[0] not in names:
        return False
    return not os.path.isdir(text) or not _TORCHVISION_FOLDERS.isdisjoint(os.listdir(text))


def absolute(text: str) -> str:
    """`NAME` as it is, or `NAME:FOLDER` with the folder's absolute path."""
    name, _, folder = text.partition(":")
    if not folder:
        return name
    return f"{name}:{Path(folder).expanduser().absolute()}"


def open_named(text: str) -> dict[str, Source]:
    """The train and test splits of `NAME` or `NAME:FOLDER`, which is downloaded first if it is not there."""
    name, _, folder = text.partition(":")
    dataset = NAMED[name]
    root = Path(folder).expanduser() if folder else _download_folder(name)
    try:
        arrays = _read_or_download(name, root)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{name} cannot be read from {root}, or fetched into it ({str(error).splitlines()[0]}). Give --data "
            f"{name}:DIR, with a folder of your own that has room; or one that holds it, if there is no network."
        ) from error
    sources: dict[str, Source] = {}
    for split, (pixels, labels, classes) in arrays.items():
        pixels = np.require(pixels, np.uint8, ["C_CONTIGUOUS", "WRITEABLE"])
        sources[split] = ArraySource(f"{name} ({split})", pixels, labels, classes)
        sources[split].defaults = dataset.defaults
    return sources


def _download_folder(name: str) -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache, "dtrain", name)


def _read_or_download(name: str, root: Path) -> Arrays:
    """One process at a time holds the lock. The first downloads, and torchvision finds the files there for the rest."""
    dataset = NAMED[name]
    if not (root / _DOWNLOADING).exists():  # or else another rank is still unpacking the files
        with suppress(FileNotFoundError):
            return dataset.read(dataset.torchvision_class, root)
    root.mkdir(parents=True, exist_ok=True)
    with slow_call(f"Fetching {name}"), locked(root / ".lock"):
        (root / _DOWNLOADING).touch()
        log.info(f"Fetching {name} into {root}")
        try:
            dataset.torchvision_class(root, download=True)
        finally:
            (root / _DOWNLOADING).unlink()
    return dataset.read(dataset.torchvision_class, root)
