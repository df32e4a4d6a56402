"""What a label means. Each kind of target is one file here, with one `Task` subclass.

The file is found by itself: nothing lists the tasks. See `base.py` for the questions that a task answers.
"""

import dataclasses
import functools
import importlib
import pkgutil

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.labels import UNKNOWN
from dtrain.errors import UserError, did_you_mean
from dtrain.tasks.base import LabelledData, Task

__all__ = ["Task", "choose_task", "task_named", "with_label_form"]


@functools.cache
def known_tasks() -> dict[str, type[Task]]:
    """Every task that a file of this package defines, by the name that `--task` takes."""
    found = {}
    for module_info in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{module_info.name}")
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Task) and value is not Task:
                found[value.name] = value
    return found


def task_named(name: str) -> type[Task]:
    """The task that `--task NAME` means."""
    tasks = known_tasks()
    if name not in tasks:
        raise UserError(f"--task: {name!r} is not one of {', '.join(tasks)}.{did_you_mean(name, tasks)}")
    return tasks[name]


def with_label_form(config: DataConfig) -> DataConfig:
    """`config`, for the sources: it also says what the task that `--task` names takes as a label."""
    if not config.task:
        return config
    return dataclasses.replace(config, label_form=task_named(config.task).label_form)


def choose_task(config: DataConfig, data: LabelledData) -> type[Task]:
    """The task that `--task` names, or else the one that the training set's labels suit."""
    name = config.task or _suitable_task(config, data)
    if not name:
        raise UserError(f"Cannot tell what the labels of {data.name} mean. Give --task {' or '.join(known_tasks())}.")
    return task_named(name)


def _suitable_task(config: DataConfig, data: LabelledData) -> str | None:
    if data.label_form:
        return {"tags": "multi-label", "numbers": "regression"}.get(data.label_form)
    if data.classes or config.classes or config.num_classes:
        return "classification"
    if data.labels.ndim == 2:  # a vector of zeros and ones could be tags or a class too
        return None if np.isin(data.labels, (1, 0, UNKNOWN)).all() else "regression"
    return "regression" if data.labels.dtype.kind == "f" else "classification"
