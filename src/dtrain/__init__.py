"""Train image classifiers with PyTorch DDP. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtrain.config import Config
    from dtrain.data.loader import Loader
    from dtrain.data.subset_loaders import subsets
    from dtrain.inference.trained import load_model
    from dtrain.meters import AverageMeter, accuracy
    from dtrain.training.run import train

__all__ = ["AverageMeter", "Config", "Loader", "accuracy", "load_model", "subsets", "train"]

# Imported on first use, so that `dtrain --help` and `dtrain status` do not wait for torch.
_HOMES = {
    "AverageMeter": "meters",
    "Config": "config",
    "Loader": "data.loader",
    "accuracy": "meters",
    "load_model": "inference.trained",
    "subsets": "data.subset_loaders",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dtrain' has no attribute {name!r}")
    return getattr(import_module(f"dtrain.{_HOMES[name]}"), name)
