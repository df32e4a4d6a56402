"""Whether a command has a stored run's settings, and the settings with which that run then continues.

A run stores the settings that its user *gave*, and every value that was decided. The same command is known by the
former, and continues with the latter. So a default or a recipe may change, or go, without touching a stored run.
Another command has the run's settings only if it comes to the same values today, as the run's `config.toml` does.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from dtrain.config import Config, ResolvedConfig
from dtrain.config.config import DECIDED
from dtrain.config.recipes import stored, stored_values
from dtrain.config.values import flag, is_optional
from dtrain.models.hub.names import pretrained_of
from dtrain.runs.checkpoint import State
from dtrain.runtime import user_code
from dtrain.runtime.seeding import digest

LENGTH = ("epochs", "steps")  # these may change while a run continues, if `--out` names it
_FIELDS = {field.name: field for field in dataclasses.fields(Config)}
FIXED = [name for name, field in _FIELDS.items() if not field.metadata["may_change_on_resume"] and name not in LENGTH]
_COUNTED_BY_CONTENT = ("pretrained", "resume_from", "teacher", "teacher_classes")
_COMPLETED_BY_DTRAIN = ("mean", "std", "model_args")
_FITTED = ("batch_size", "val_every", "warmup_steps", "backbone_lr_scale")  # to the data or the model, unless given


def _comparable(name: str, value: Any) -> Any:
    """The value without where its file lies. What the file holds is compared elsewhere."""
    if name in _COUNTED_BY_CONTENT and isinstance(value, str):
        return "named"
    reference = user_code.split_reference(value)
    return f"{reference.file.name}:{reference.function}" if reference else value


def command_key(given: Mapping[str, Any], recipe: str | None) -> str:
    """A digest of what the user gave, less the length and the settings that may change on resuming."""
    fixed = {name: _comparable(name, value) for name, value in stored_values(given).items() if name in FIXED}
    return digest(recipe, json.dumps(fixed, sort_keys=True))


def differing(header: State, command: Config) -> list[str]:
    """The settings, other than the length, in which `command` is not known to agree with the stored run."""
    if command_key(header["given"], header["recipe"]) == command_key(command.given, command.recipe):
        return []
    names = FIXED
    if command.out and not header["given_is_known"]:  # the run keeps whatever dtrain or a recipe may have chosen
        surely_given = {name for name in header["given"] if not (command.recipe or _is_open(name, command))}
        names = [name for name in FIXED if name in command.given or name in surely_given]
    derived = header["config"].get("derived", ())
    names = [name for name in names if not (name in derived and _is_open(name, command))]
    return unequal(names, header, command)


def unequal(names: list[str], header: State, config: Config) -> list[str]:
    """Those of `names` that have another value in `config` than in the stored run."""
    before, now = header["config"], _values(config)
    return [name for name in names if _comparable(name, before.get(name)) != _comparable(name, now.get(name))]


def _values(config: Config) -> dict[str, Any]:
    return stored(config) | {"pretrained": pretrained_of(config)}  # which is decided without the data


def may_yet_agree(name: str, command: Config) -> bool:
    """Whether the command's value for this setting is known only once its data has been seen."""
    is_open = (getattr(command, name) is None and name in DECIDED) or (name in _FITTED and name not in command.given)
    return is_open or name in _COMPLETED_BY_DTRAIN


def _is_open(name: str, command: Config) -> bool:
    return getattr(command, name) in (None, {}, (), "auto")


def in_words(name: str, header: State, config: Config) -> str:
    return f"{flag(name)}: {header['config'].get(name)} -> {_values(config).get(name)}"


def has_other_length(header: State, command: Config) -> bool:
    same_flags = all(header["given"].get(name) == command.given.get(name) for name in LENGTH)
    if same_flags and header["recipe"] == command.recipe:
        return False
    return bool(unequal(list(LENGTH), header, command))


def continued_config(header: State, command: Config) -> ResolvedConfig:
    """The stored run's values, with the command's paths and length, and its flags for all that may change."""
    before, values = header["config"], dict(vars(command))
    kept = [*FIXED, "derived", *(() if has_other_length(header, command) else LENGTH)]
    for name in kept:
        names_a_file = name in _COUNTED_BY_CONTENT or user_code.split_reference(values[name])
        if not (name in command.given and names_a_file) and (name in before or is_optional(_FIELDS[name])):
            values[name] = before.get(name)
    never_given = before.keys() - {*FIXED, *LENGTH, *command.given, *header["given"]}
    return ResolvedConfig(**values | {name: before[name] for name in never_given})


def given_so_far(header: State | None, command: Config) -> State:
    """The header's entries on what the user gave. A run stays known by its first command, whichever continues it."""
    given, recipe = stored_values(command.given), command.recipe
    follows = header.get("follows") if header else command.follows  # the recipe, also where it is only implied
    if header and header["given_is_known"]:
        given = {name: value for name, value in given.items() if name not in FIXED}
        given |= {name: value for name, value in header["given"].items() if name in FIXED}
        recipe = header["recipe"]
    return {"given": given, "recipe": recipe, "follows": follows, "given_is_known": True}
