"""The runs that a run starts from, through `--pretrained` or `--resume-from`.

A parent may go on training, or delete old checkpoints, long after its child has taken what it needed. Likewise a
published model may be out of reach when a run that started from it is continued.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import Config
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models import hub
from dtrain.models.hub.names import is_repository
from dtrain.runs import trained_on, weights_file
from dtrain.runs.header import read_header
from dtrain.runs.identity import run_id
from dtrain.runs.plan import Plan
from dtrain.runs.trained import checkpoint_in

# Each setting, and the checkpoints that it takes from a run's folder.
_PREFERRED = {"pretrained": ("best.pt", "last.pt"), "resume_from": ("last.pt",)}


class Parent(NamedTuple):
    run_id: str
    step: int
    records: list[dict[str, Any]]  # of what it, and its own parents, were trained on


def find_missing(config: Config, world: World) -> frozenset[str]:
    """Every rank must call this. It returns the settings whose path holds no checkpoint, the same on each rank."""
    missing = [setting for setting in _PREFERRED if _has_no_checkpoint(config, setting)]
    return world.broadcast(frozenset(setting for of_rank in world.gather(missing) for setting in of_rank))


def _has_no_checkpoint(config: Config, setting: str) -> bool:
    value = getattr(config, setting)
    if value is True and config.model and is_repository(config.model):
        return not hub.has_weights(config.model)
    if not isinstance(value, str) or _is_hub_folder(value):
        return False
    try:
        checkpoint_in(value, *_PREFERRED[setting])
    except UserError:
        return True
    return False


def _is_hub_folder(value: str) -> bool:
    return weights_file.in_hub_folder(Path(value).expanduser()) is not None


def names_same_path(config: Config, setting: str, earlier_settings: dict[str, Any]) -> bool:
    value = getattr(config, setting)
    if value is True and config.model and is_repository(config.model):
        return earlier_settings.get(setting) is True and earlier_settings.get("model") == config.model
    return isinstance(value, str) and os.path.abspath(os.path.expanduser(value)) == earlier_settings.get(setting)


def read_parents(plan: Plan, missing: Collection[str], world: World) -> dict[str, Parent]:
    """Every rank must call this. It returns a parent for each setting that names a checkpoint of dtrain's."""
    headers = {}
    if plan.weights and "pretrained" not in missing:
        headers["pretrained"] = plan.weights.header
    if plan.teacher:  # a student learns from what its teacher was trained on, so that is not held out either
        headers["teacher"] = plan.teacher.header
    origin = plan.config.resume_from
    if origin and "resume_from" not in missing and world.rank == 0 and not _is_hub_folder(origin):
        headers["resume_from"] = read_header(checkpoint_in(origin, *_PREFERRED["resume_from"]))
    parents = {
        setting: Parent(run_id(header["identity"]), header["step"], trained_on.records_in(header))
        for setting, header in headers.items()
        if header
    }
    return world.broadcast(parents)
