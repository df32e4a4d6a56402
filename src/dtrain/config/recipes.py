"""Settings as TOML: the built-in recipes, users' own, and a run's `config.toml`."""

import dataclasses
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from dtrain.config.redaction import redact
from dtrain.config.text_files import read_text
from dtrain.errors import UserError, did_you_mean

FORMAT = 1
MAX_BYTES = 1_000_000
MAX_NESTING = 32
BUILT_IN = Path(__file__).parent.parent / "recipes"

# These say what to do at one start. In a stored config they would act again on every use of it.
_NOT_STORED = {"out", "fresh", "time_budget", "requeue", "profile"}


def recipe_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def read_recipe(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    path = BUILT_IN / f"{recipe}.toml" if recipe in recipe_names() else Path(recipe).expanduser()
    if not os.path.isfile(path):
        raise UserError(
            f"--recipe {recipe}: no such file or built-in recipe.{did_you_mean(str(recipe), recipe_names())} "
            f"The built-in ones: {', '.join(recipe_names())}."
        )
    table = read_toml(path)
    if (version := table.pop("format", FORMAT)) != FORMAT:
        raise UserError(f"{path} has format {version!r}, and this dtrain reads {FORMAT}. Upgrade dtrain.")
    return table


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES, "config")
    if _nesting(text) > MAX_NESTING:  # tomllib recurses on brackets, and is quadratic in a dotted key
        raise UserError(f"{path} nests deeper than the limit of {MAX_NESTING}. Settings are flat keys.")
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Write `key = value` lines, with text in straight quotes, "
            "plain spaces, a decimal point in numbers, and / in paths."
        ) from None
    if not text.strip():
        raise UserError(f"{path} is empty. Was it saved?")
    return table


def _nesting(text: str) -> int:
    bare = re.sub(r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'|#.*""", "s", text)
    depth = deepest = 0
    for bracket in re.findall(r"[\[\]{}]", bare):
        depth = max(0, depth + (1 if bracket in "[{" else -1))
        deepest = max(deepest, depth)
    return max(deepest, *(part.count(".") for part in re.split(r"[=,\n]", bare)))


def stored(config: Any) -> dict[str, Any]:
    """A config as plain values without credentials, for a checkpoint or `config.toml`."""
    return {
        name: redact(value) if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
        for name, value in sorted(dataclasses.asdict(config).items())
        if value is not None and name not in _NOT_STORED
    }


def to_toml(config: Any) -> str:
    return tomli_w.dumps({"format": FORMAT} | stored(config))
