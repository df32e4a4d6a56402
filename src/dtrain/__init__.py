"""Train image classifiers with PyTorch DDP. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtrain.commands.loader import Loader
    from dtrain.commands.subsets import subsets
    from dtrain.commands.train import train
    from dtrain.config import Config
    from dtrain.distributed.meters import AverageMeter, accuracy
    from dtrain.runs.trained import load_model

__all__ = ["AverageMeter", "Config", "Loader", "accuracy", "load_model", "subsets", "train"]

# Imported on first use, so that `dtrain --help` and `dtrain status` do not wait for torch.
_HOMES = {
    "AverageMeter": "distributed.meters",
    "Config": "config",
    "Loader": "commands.loader",
    "accuracy": "distributed.meters",
    "load_model": "runs.trained",
    "subsets": "commands.subsets",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dtrain' has no attribute {name!r}")
    return getattr(import_module(f"dtrain.{_HOMES[name]}"), name)
