"""How dtrain 0.1.0 read data, where that differs from today.

A run that it stored (format 1) keeps its samples, its split and its labels. When such a run is continued, evaluated or
replayed, its config has `data_format = 1`, and the readers turn to this module. No other run uses any of it.
"""

from dtrain.config import DataConfig
from dtrain.errors import UserError
from dtrain.runtime.logs import log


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
