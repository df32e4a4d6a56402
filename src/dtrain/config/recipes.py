"""Settings as TOML: the built-in recipes, users' own, and a run's `config.toml`.

A run at 32 pixels stores `image_size = 32`, and also `eval_image_size = 32`, which dtrain derived from it. With
`--recipe RUN/config.toml --image-size 48`, the second must be derived again, unless the user had chosen it. So
`config.toml` lists the values that dtrain chose, under `derived`.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli  # unlike the standard library's copy of it, this limits how deeply a file may nest
import tomli_w

from dtrain.config.redaction import redact
from dtrain.config.text_files import read_text
from dtrain.errors import UserError, did_you_mean

FORMAT = 1
MAX_BYTES = 1_000_000
BUILT_IN = Path(__file__).parent.parent / "recipes"

# These say what to do at one start. In a stored config they would act again on every use of it.
_NOT_STORED = {"out", "fresh", "time_budget", "requeue", "profile", "stored_class_list", "label_form"}

_OF_THE_WEIGHTS = ("image_size", "crop_pct", "crop_mode", "interpolation", "channels", "mean", "std", "pixel_range")
_OF_THE_LABELS = ("task", "num_classes")

# A setting, and the settings whose derived values depend on it. Other data leaves the preprocessing alone, so that
# a run's config.toml can prepare new images for that run's model.
_DEPENDENTS = {
    "data": (*_OF_THE_LABELS, "shuffle", "group_field"),
    "label_field": _OF_THE_LABELS,
    "classes": _OF_THE_LABELS,
    "num_classes": ("task",),
    "image_field": ("channels",),
    "task": ("num_classes", "loss", "best_by"),
    "balance_classes": ("shuffle",),
    "model": (*_OF_THE_WEIGHTS, "pretrained"),
    "pretrained": (*_OF_THE_WEIGHTS, "model", "model_args"),
    "max_image_size": ("image_size",),
    "max_upscale": ("image_size",),
    "image_size": ("eval_image_size", "augment", "model", "model_args"),
    "augment": ("flip",),
    "channels": ("mean", "std"),
    "normalize": ("mean", "std"),
    "optimizer": ("lr",),
}


def recipe_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def names_file(recipe: str | os.PathLike[str]) -> bool:
    """Whether `recipe` is the user's own file, and not the name of a recipe that dtrain has, or may once have had."""
    if recipe in recipe_names():
        return False
    return not (isinstance(recipe, str) and re.fullmatch(r"[\w-]+", recipe)) or os.path.isfile(recipe)


def read_recipe(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings of a built-in recipe or a TOML file, not yet checked."""
    path = BUILT_IN / f"{recipe}.toml" if recipe in recipe_names() else Path(recipe).expanduser()
    if not os.path.isfile(path):
        raise UserError(
            f"--recipe {recipe}: no such file or built-in recipe.{did_you_mean(str(recipe), recipe_names())} "
            f"The built-in ones: {', '.join(recipe_names())}."
        )
    table = read_toml(path)
    is_a_runs_config = "format" in table
    version = table.pop("format", FORMAT)
    if version != FORMAT:
        raise UserError(f"{path} has format {version!r}, and this dtrain reads {FORMAT}. Upgrade dtrain.")
    # Where a run's config does not list what was derived, this one value can be told.
    if is_a_runs_config and "eval_image_size" in table and table["eval_image_size"] == table.get("image_size"):
        table.setdefault("derived", ["eval_image_size"])
    return table


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES, "config")
    if not text.strip():
        raise UserError(f"{path} is empty. Was it saved?")
    try:
        return tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Write `key = value` lines, with text in straight quotes, "
            "plain spaces, a decimal point in numbers, and / in paths."
        ) from None


def stored(config: Any) -> dict[str, Any]:
    """A config as plain values without credentials, for a checkpoint or `config.toml`."""
    return stored_values({name: value for name, value in dataclasses.asdict(config).items() if value is not None})


def stored_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Some settings in the form that `stored` gives them."""
    values = {}
    for name, value in sorted(settings.items()):
        if isinstance(value, str):
            value = redact(value)
        elif isinstance(value, tuple):
            value = list(value)
        if name not in _NOT_STORED:
            values[name] = value
    return values


def to_toml(config: Any) -> str:
    return tomli_w.dumps({"format": FORMAT} | stored(config))


def without_outdated(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`stored`, less the derived values that depend, directly or not, on something that `overrides` changes."""
    derived = set(stored.get("derived", ())) - overrides.keys()
    changed = [name for name, value in overrides.items() if value != stored.get(name)]
    outdated: set[str] = set()
    while changed:
        cause = changed.pop()
        if cause == "model" and cause in outdated:  # dtrain's own choice of model has no say in the preprocessing
            continue
        for name in derived.intersection(_DEPENDENTS.get(cause, ())) - outdated:
            outdated.add(name)
            changed.append(name)
    kept = {name: value for name, value in stored.items() if name not in outdated}
    return kept | {"derived": tuple(sorted(derived - outdated))}
