"""From the arguments of `dtrain.evaluate`, `predict` and `export` to what their commands take."""

import copy
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from dtrain.commands.result import Result
from dtrain.config import Config
from dtrain.config.values import checked
from dtrain.errors import UserError
from dtrain.runs import checkpoint
from dtrain.runs.parts import Objects, take_objects

Location = str | os.PathLike[str]


class Arguments(NamedTuple):
    run: str | None
    flags: dict[str, Any]  # with a placeholder for each object that this call was given
    objects: Objects  # those, and the ones that the run was trained with


def take_arguments(
    run: Location | Result | None, given: Mapping[str, Any], settings: Mapping[str, Any], metric: Any = None
) -> Arguments:
    """`given` has the keywords that may be objects. Modules are copied, so the caller's stay as they are."""
    given = {name: os.fspath(part) if isinstance(part, os.PathLike) else part for name, part in given.items()}
    config, objects = take_objects(Config(), given, metric, callbacks=None)
    flags = checked(settings, Config) | config.given

    of_run = run._objects if isinstance(run, Result) else Objects()
    parts = {name: part for name, part in of_run.by_setting.items() if name not in flags} | objects.by_setting
    copies = {name: copy.deepcopy(part) for name, part in parts.items() if isinstance(part, nn.Module)}
    metrics = objects.metrics if "metric" in flags else of_run.metrics
    return Arguments(None if run is None else path_of(run), flags, Objects(parts | copies, metrics))


def path_of(run: Location | Result) -> str:
    if isinstance(run, Result):
        header = checkpoint.peek(run.out)
        if header and run._run_id not in (None, header["id"]):
            raise UserError(
                f"{run.out} now holds another run than this Result's. If --fresh has moved that one aside, give its "
                f"folder, such as {run.out}.old-1, in place of the Result."
            )
        return str(run.out)
    if not isinstance(run, str | os.PathLike):
        raise UserError(
            f"The first argument must be a run's folder or the Result of dtrain.train, not {type(run).__name__}. "
            "A model that the run was trained with goes after it, as model=."
        )
    return os.fspath(run)
