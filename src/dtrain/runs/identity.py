"""What makes a run this run: its settings, its data, its code and the weights that it starts from.

The same command with the same identity continues a run, and anything else is another run. An identity is a flat dict,
whose keys and values are part of the stored format:

    {"format": 2, "lr": 0.2, "train": "9f3a…", "class list": "c01d…", "loss.gamma": "5", …}

Format 1 lacks the key "format", the data's content, imported modules, and what an object from Python has captured.
"""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from dtrain.config import Config, ResolvedConfig
from dtrain.config.recipes import stored
from dtrain.config.values import flag
from dtrain.data import format1
from dtrain.data.loading.streams import size_at
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runs.checkpoint import State
from dtrain.runs.parts import own_metric_origins
from dtrain.runs.plan import Plan
from dtrain.runtime import user_code
from dtrain.runtime.logs import log
from dtrain.runtime.object_state import Description, changes, describe, describe_model
from dtrain.runtime.seeding import digest
from dtrain.runtime.user_imports import imported_beside

FORMAT = 2
LENGTH = ("epochs", "steps")  # these may grow while a run continues
# For each setting that names a checkpoint to start from, the key that holds what that checkpoint was.
PARENT_KEYS = {"pretrained": "weights", "resume_from": "branched from"}

_MEANINGS = {
    "format": "the version of dtrain that started it",
    "train": "the training set's files or labels",
    "val": "the validation set's files or labels",
    "test": "the test set's files or labels",
    "class list": "the class list",
    "structure": "the model's structure",
    "weights": "the pretrained weights",
    "teacher": "the teacher's weights, classes or input",
    "branched from": "the checkpoint that --resume-from names",
}


class Identity(NamedTuple):
    values: dict[str, Any]
    # The paths, such as `loss.generator`, of captured values that cannot be compared or that differ between ranks.
    left_out: list[str]
    of_objects: Description  # what was passed in from Python, as this rank sees it


def fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that a run cannot change, if they differ from their defaults.

    Leaving out the defaults lets a later release add settings without changing any run's identity.
    """
    defaults = stored(Config())
    names = {field.name for field in dataclasses.fields(Config) if not field.metadata["may_change_on_resume"]}
    return {name: value for name, value in stored(config).items() if name in names and value != defaults.get(name)}


def identity_of(plan: Plan, branched_from: str | None, world: World) -> Identity:
    """Every rank must call this, and all get the same result. `branched_from` tells what `--resume-from` holds."""
    values = _settings_and_files(plan) | _data_and_model(plan)
    if format1.applies(plan.config):
        values |= {f"{name} code": format1.object_digest(part) for name, part in plan.objects.by_setting.items()}
        of_objects = Description()
    else:
        values["format"] = FORMAT
        for split, source in plan.dataset.splits.items():
            values[f"{split} content"] = source.version()
        values |= _imported_code(plan)
        if values.pop("resume_from", None):  # what the checkpoint holds counts, and not where it lies
            values[PARENT_KEYS["resume_from"]] = branched_from
        of_objects = _objects_as_they_began(plan, values)

    values = json.loads(json.dumps(values))  # as it will come back from a checkpoint
    if _keys_that_differ(values, world):
        raise UserError("The ranks see different data, code or settings. Make every node's copy the same.")
    left_out = {*world.broadcast(of_objects.uncomparable), *_keys_that_differ(of_objects.values, world)}
    values |= {f"object {path}": value for path, value in of_objects.values.items() if path not in left_out}
    return Identity(values, sorted(left_out), of_objects)


def remember_changes(plan: Plan, identity: Identity) -> None:
    """Call this as training ends, so that what it did to the user's objects does not make the next call another run."""
    if identity.of_objects.values:
        others = {key: value for key, value in identity.values.items() if not key.startswith("object ")}
        changes.remember(run_id(others), before=identity.of_objects, after=_describe_objects(plan))


def _objects_as_they_began(plan: Plan, other_values: dict[str, Any]) -> Description:
    now = _describe_objects(plan)
    before = changes.as_they_began(run_id(other_values), now)
    changed = changes.changed_paths(before, now)
    if changed:
        log.warning(
            f"The earlier call of this run changed {abbreviate(changed)}. It still counts as the same run, but no "
            "checkpoint holds such values. If the loss depends on one, the result will differ from an unbroken run's: "
            "count with batch.step, and keep other state in the model's buffers."
        )
    return before


def _named_code(plan: Plan) -> dict[str, user_code.Reference]:
    """Each `file.py:function` that decides the run, by its key in the identity."""
    named = {name: value for name, value in stored(plan.config).items() if name != "metric"}
    origins = own_metric_origins(plan.config, plan.objects)
    named |= {f"metric {name}": origins[name] for name in plan.best_by.own_metrics}
    return {name: reference for name, value in named.items() if (reference := user_code.split_reference(value))}


def _settings_and_files(plan: Plan) -> dict[str, Any]:
    """A `file.py:function` counts by the file's name and text, and not by where it lies."""
    values = fixed_settings(plan.config)
    for counted_by_content in ("pretrained", "teacher", "teacher_classes"):
        values.pop(counted_by_content, None)
    for name, reference in _named_code(plan).items():
        values[name] = f"{reference.file.name}:{reference.function}"
        values[f"{name} code"] = code_digest(str(reference))
    return values


def _imported_code(plan: Plan) -> dict[str, str]:
    """The text of the modules that those files import from beside them."""
    values = {}
    for reference in _named_code(plan).values():
        for module in imported_beside(reference.file):
            name = module.relative_to(reference.file.parent)
            values[f"module {name} of {reference.file.name}"] = _text_digest(module)
    return values


def code_digest(setting: str | None) -> str | None:
    """Of the file's text, if the setting is `file.py:function`."""
    reference = user_code.split_reference(setting)
    if reference is None or not reference.file.is_file():
        return None
    return _text_digest(reference.file)


def _text_digest(file: Path) -> str:
    return digest(file.read_bytes().replace(b"\r\n", b"\n"))


def _data_and_model(plan: Plan) -> dict[str, Any]:
    values = {split: source.fingerprint for split, source in plan.dataset.splits.items()}
    values["class list"] = digest(*plan.task.class_names)
    shapes = [
        (name, None if nn.parameter.is_lazy(tensor) else list(tensor.shape))
        for name, tensor in plan.model.state_dict(keep_vars=True).items()
        if torch.is_tensor(tensor)
    ]
    values["structure"] = digest(*shapes)
    if plan.weights:
        values[PARENT_KEYS["pretrained"]] = plan.weights.digest
    if plan.teacher:
        values["teacher"] = digest(plan.teacher.digest, code_digest(plan.teacher.config.model))
    return values


def _describe_objects(plan: Plan) -> Description:
    """What was passed in from Python. A dataset speaks for itself, through its source."""
    objects = {name: part for name, part in plan.objects.by_setting.items() if name not in ("data", "model")}
    for name in plan.best_by.own_metrics:
        if name in plan.objects.metrics:
            objects[f"metric {name}"] = plan.objects.metrics[name]
    descriptions = [describe(part, name, skip=[plan.model]) for name, part in objects.items()]
    if "model" in plan.objects.by_setting:
        descriptions.append(describe_model(plan.objects.by_setting["model"]))
    values = {path: value for description in descriptions for path, value in description.values.items()}
    return Description(values, [path for description in descriptions for path in description.uncomparable])


def _keys_that_differ(values: dict[str, Any], world: World) -> set[str]:
    """Every rank must call this. It returns the keys under which any rank has another value than rank 0."""
    first = world.broadcast(values)
    own = {key for key in first.keys() | values.keys() if first.get(key) != values.get(key)}
    return world.broadcast(set().union(*world.gather(own)))


def run_id(values: dict[str, Any]) -> str:
    """One digest for a run, which stays the same when the run is extended."""
    return digest(json.dumps({key: value for key, value in values.items() if key not in LENGTH}, sort_keys=True))


def differences(state: State, plan: Plan, identity: Identity, ignored: Iterable[str]) -> list[str]:
    """What tells the stored run `state` from this one, in words. The keys `ignored` do not count."""
    before, now = state["identity"], identity.values
    skipped = {*ignored, *(f"object {path}" for path in (*identity.left_out, *state.get("left_out", ())))}
    changed = [key for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)]
    changed = [key for key in changed if key not in skipped]

    old_config = ResolvedConfig(**state["config"])
    found = [_in_words(key, old_config, plan.config) for key in changed if key not in LENGTH]
    if changed and not found:
        return _length_differences(old_config, plan, state["step"])
    return list(dict.fromkeys(found))


def _in_words(key: str, old: Config, new: Config) -> str:
    key = key.removesuffix(" content")
    if key in _MEANINGS:
        return _MEANINGS[key]
    if key.startswith("object "):
        return f"{key.removeprefix('object ')}, as passed in from Python"
    if key.startswith("module "):
        return f"the imported {key}"
    if key.startswith("metric "):
        return "the metric that --best-by names"
    if key.endswith(" code"):
        return f"the code of {flag(key.removesuffix(' code'))}"
    return f"{flag(key)}: {stored(old).get(key)} -> {stored(new).get(key)}"


def _length_differences(old_config: ResolvedConfig, plan: Plan, done: int) -> list[str]:
    """A run may change its length, if the steps that are done would have gone the same way."""
    old, new = dataclasses.replace(plan.schedule, config=old_config), plan.schedule
    change = f"the length (--epochs, --steps): {old.total_steps} -> {new.total_steps} steps"
    if new.total_steps < done:
        return [f"{change}, but {done} are done"]
    for step in range(done):
        same_size = size_at(old_config, step, old.total_steps) == size_at(plan.config, step, new.total_steps)
        if old(step) != new(step) or not same_size:
            return [f"{change}, which changes the schedule of steps already done"]
    return []
