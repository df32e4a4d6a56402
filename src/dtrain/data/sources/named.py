"""CIFAR and the MNISTs by name. torchvision fetches them; they are read here, without free unpickling."""

import gzip
import os
import pickle
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets

from dtrain.data.sources.arrays import ArraySource
from dtrain.data.sources.base import Source
from dtrain.errors import UserError
from dtrain.runtime.files import locked
from dtrain.runtime.logs import log

NAMED: dict[str, tuple[Any, dict[str, Any]]] = {
    "cifar10": (datasets.CIFAR10, {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2470, 0.2435, 0.2616)}),
    "cifar100": (datasets.CIFAR100, {"mean": (0.5071, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2762)}),
    "mnist": (datasets.MNIST, {"mean": (0.1307,), "std": (0.3081,), "flip": False}),
    "fashion-mnist": (datasets.FashionMNIST, {"mean": (0.2860,), "std": (0.3530,)}),
}


def open_named(name: str, folder: str) -> dict[str, Source]:
    dataset, defaults = NAMED[name]
    read = _read_cifar if name.startswith("cifar") else _read_idx_files
    downloads = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dtrain", name)
    root = Path(folder).expanduser() if folder else downloads
    fetching = root / ".fetching"  # files that another rank is still unpacking are not to be read
    try:
        found = None if fetching.exists() else read(dataset, root)
    except FileNotFoundError:
        found = None
    if found is None:
        try:
            root.mkdir(parents=True, exist_ok=True)
            with locked(root / ".lock"):
                fetching.touch()
                log.info(f"Fetching {name} into {root}")
                try:
                    dataset(root, download=True)
                finally:
                    fetching.unlink()
            found = read(dataset, root)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"{name} is not in {root}, and fetching it failed ({str(error).splitlines()[0]}). "
                f"Fetch it on a machine with a network, and give --data {name}:DIR."
            ) from error
    splits: dict[str, Source] = {}
    for split, (pixels, labels, classes) in found.items():
        splits[split] = ArraySource(f"{name} ({split})", np.require(pixels, np.uint8, ["C", "W"]), labels, classes)
        splits[split].defaults = defaults
    return splits


Arrays = dict[str, tuple[np.ndarray, np.ndarray, list[str]]]


def _read_idx_files(dataset: Any, root: Path) -> Arrays:
    def array(stem: str, dimensions: int) -> np.ndarray:
        folders = (root, root / "raw", root / dataset.__name__ / "raw")
        names = [f"{stem}{joint}idx{dimensions}-ubyte{end}" for end in (".gz", "") for joint in "-."]
        for path in (folder / name for folder in folders for name in names):
            if path.is_file():
                return read_idx(path, dimensions)
        raise FileNotFoundError(names[0])

    found: Arrays = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        pixels, labels = array(f"{prefix}-images", 3), array(f"{prefix}-labels", 1)
        if len(pixels) != len(labels):
            raise UserError(f"{root}: {prefix} has {len(pixels)} images but {len(labels)} labels. Fetch it again.")
        found[split] = pixels[..., None], labels, dataset.classes
    return found


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", data)
        if magic != 0x800 + dimensions:
            raise ValueError("not an idx file of bytes")
        return np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and fetch it again.") from None


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct", "_frombuffer"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _read_cifar(dataset: Any, root: Path) -> Arrays:
    folder = root if (root / dataset.meta["filename"]).exists() else root / dataset.base_folder

    def load(name: str, *keys: str) -> list[Any]:
        with (folder / name).open("rb") as file:
            try:
                table = _ArraysOnly(file, encoding="latin1").load()
                return [table[key] for key in keys]
            except Exception as error:
                raise UserError(f"{folder / name} is damaged ({error}). Delete it and fetch it again.") from None

    (classes,) = load(dataset.meta["filename"], dataset.meta["key"])
    label_key = dataset.meta["key"].replace("label_names", "labels")
    found: Arrays = {}
    for split, files in (("train", dataset.train_list), ("test", dataset.test_list)):
        planes, labels = map(np.concatenate, zip(*(load(name, "data", label_key) for name, _ in files), strict=True))
        found[split] = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, classes
    return found
