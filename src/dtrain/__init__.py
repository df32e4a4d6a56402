"""Train image classifiers with PyTorch DDP. The names in `__all__` are the whole public API."""

import random
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtrain.commands.evaluate import evaluate
    from dtrain.commands.export import export
    from dtrain.commands.load_model import load_model
    from dtrain.commands.loader import Loader
    from dtrain.commands.predict import predict
    from dtrain.commands.result import Result
    from dtrain.commands.subsets import subsets
    from dtrain.commands.train import train
    from dtrain.config import Config
    from dtrain.distributed.meters import AverageMeter
    from dtrain.engine.callbacks import Report
    from dtrain.engine.train_step import TrainBatch
    from dtrain.tasks.metrics.base import accuracy

__all__ = [
    "AverageMeter",
    "Config",
    "Loader",
    "Report",
    "Result",
    "TrainBatch",
    "accuracy",
    "evaluate",
    "export",
    "load_model",
    "predict",
    "subsets",
    "train",
]

# Each is imported at its first use, so that `dtrain --help` and `dtrain status` do not wait for torch.
_MODULES = {
    "AverageMeter": "distributed.meters",
    "Config": "config",
    "Loader": "commands.loader",
    "Report": "engine.callbacks",
    "Result": "commands.result",
    "TrainBatch": "engine.train_step",
    "accuracy": "tasks.metrics.base",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "load_model": "commands.load_model",
    "predict": "commands.predict",
    "subsets": "commands.subsets",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dtrain' has no attribute {name!r}")
    if name != "Config":
        import_module("torch")  # first, so that torch keeps the warning filters that it sets for itself
    # As they load, requests and botocore add warning filters, and rich draws from `random`. Both are undone.
    random_state = random.getstate()
    with warnings.catch_warnings():
        module = import_module(f"dtrain.{_MODULES[name]}")
    random.setstate(random_state)
    globals()[name] = getattr(module, name)  # so that this runs once for each name
    return globals()[name]
