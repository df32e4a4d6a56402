"""The pickles that CIFAR-10 and CIFAR-100 come in, read without letting them run code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from dtrain.errors import UserError

_ARRAY_BUILDERS = ("ndarray", "dtype", "_reconstruct", "_frombuffer")


class _ArraysOnly(pickle.Unpickler):
    """Unpickles plain values and numpy's arrays, and refuses everything else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _ARRAY_BUILDERS:
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)  # its name from numpy 2
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_cifar(torchvision_class: Any, root: Path) -> dict[str, tuple[np.ndarray, np.ndarray, list[str]]]:
    """For the train and test splits under `root`: pixels [N, 32, 32, 3], labels [N] and the class names."""
    names_file = torchvision_class.meta["filename"]
    names_key = torchvision_class.meta["key"]  # "label_names", or CIFAR-100's "fine_label_names"
    labels_key = names_key.replace("label_names", "labels")
    folder = root if (root / names_file).exists() else root / torchvision_class.base_folder
    (classes,) = _load(folder / names_file, names_key)
    splits = {}
    for split, files in (("train", torchvision_class.train_list), ("test", torchvision_class.test_list)):
        batches = [_load(folder / name, "data", labels_key) for name, _checksum in files]
        planes = np.concatenate([data for data, _ in batches]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([labels for _, labels in batches])
        splits[split] = planes.transpose(0, 2, 3, 1), labels, classes
    return splits


def _load(path: Path, *keys: str) -> list[Any]:
    """The values of `keys` in the pickled dict at `path`."""
    with path.open("rb") as file:
        try:
            table = _ArraysOnly(file, encoding="latin1").load()  # written by Python 2
            return [table[key] for key in keys]
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(f"{path} is damaged ({error}). Delete it and fetch it again.") from None
