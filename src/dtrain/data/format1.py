"""How dtrain 0.1.0 read data, where that differs from today.

A run that it stored (format 1) keeps its samples, its split and its labels. When such a run is continued, evaluated or
replayed, its config has `data_format = 1`, and the readers turn to this module. No other run uses any of it.
"""

import inspect
import re
from contextlib import suppress
from typing import Any

import numpy as np

from dtrain.config import DataConfig
from dtrain.errors import UserError
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest


def applies(config: DataConfig) -> bool:
    return config.data_format == 1


def warn(problem: str) -> None:
    """Say that the run's reading of its data is known to be wrong. `problem` is one or more sentences."""
    log.warning(f"{problem} This run was started by dtrain 0.1.0, and keeps that reading; --fresh starts anew.")


def refuse_unless_stored(config: DataConfig, problem: str, cure: str) -> None:
    """Stop a new run at something that cannot be meant. A format-1 run has been trained that way, and goes on."""
    if not applies(config):
        raise UserError(f"{problem} {cure}")
    warn(problem)


def object_digest(part: Any) -> str:
    """An object's part in a format-1 identity: its printed form, and its text unless it is a library's."""
    text = ""
    with suppress(OSError, TypeError):
        definition = part if inspect.isroutine(part) or inspect.isclass(part) else type(part)
        if "-packages" not in inspect.getfile(definition):
            text = inspect.getsource(definition)
    is_printed = callable(part) or hasattr(part, "param_groups")  # a dataset is not
    return digest(text, re.sub(r" at 0x\w+", "", repr(part)) if is_printed else "")


def strata(labels: np.ndarray, right_strata: np.ndarray) -> np.ndarray:
    """The groups by which `--val-fraction` divided a set: the labels if they were held as integers, or else none."""
    groups = labels if labels.dtype.kind == "i" else np.zeros(len(labels), np.int64)
    extra_groups = len(np.unique(groups)) - len(np.unique(right_strata))
    if extra_groups > 0:
        warn("--val-fraction treats each whole-number target as a class, so it holds out no target that occurs once.")
    elif extra_groups < 0:
        warn("--val-fraction does not hold out the same part of each class, because the labels are floats.")
    return groups
