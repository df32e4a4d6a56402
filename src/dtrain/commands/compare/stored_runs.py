"""Reading finished runs from their `config.toml`, their `summary.json` and a checkpoint's header."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtrain.commands.compare.experiments import facts_of_experiment, has_validated_on_test
from dtrain.config import Config
from dtrain.config.recipes import read_recipe, stored
from dtrain.config.values import names_code
from dtrain.errors import UserError, abbreviate
from dtrain.runs import checkpoint, run_files
from dtrain.runtime.logs import log

_MOVED_ASIDE = re.compile(r".*\.old-\d+")  # by --fresh
_NOT_SCORES = ("count", "step")


@dataclass(frozen=True, eq=False)
class StoredRun:
    """A finished run.

    Attributes:
        folder: Where it is.
        name: Its folder, without what all the compared runs' folders have in common.
        settings: Its config. Each of `--model-args` is a setting of its own, such as `model_args.width`.
        derived: The settings whose values dtrain or `recipe` chose.
        recipe: The built-in recipe that it followed, if any.
        scores: Those of its best weights on the compared split. One that is not finite is None.
        best_by: The score that picked those weights.
        best_mode: "max" or "min", or None if the run does not say.
        validated_on_test: Whether it had no validation set, so that its `val` scores are of its test set.
        facts: What `facts_of_experiment` gives, or nothing if its checkpoints have been deleted.
    """

    folder: Path
    name: str
    settings: dict[str, Any]
    derived: frozenset[str]
    recipe: str | None
    scores: dict[str, float | None]
    best_by: str
    best_mode: str | None
    validated_on_test: bool
    facts: dict[str, str]

    @property
    def fold(self) -> int | None:
        return self.settings.get("fold")

    @property
    def seeds(self) -> tuple[int, int | None]:
        """`--seed` and `--split-seed`. The folds of one cross-validation have these in common."""
        return self.settings["seed"], self.settings.get("split_seed")

    @property
    def task(self) -> str:
        return self.settings.get("task", "classification")

    @property
    def reported_loss(self) -> str:
        """The function behind the score `loss`. A classifier reports cross-entropy even if it trains with `bce`."""
        name = self.settings.get("loss", "")
        if self.task == "classification" and not names_code(name):
            return "cross-entropy"
        return name


def read_runs(places: Sequence[str], split: str) -> list[StoredRun]:
    """The finished runs in or below `places`, each once. The others are named in a warning."""
    folders: dict[Path, Path] = {}
    for place in places:
        root = Path(place).expanduser()
        found = run_files.find_runs(root) if root.is_dir() else []
        if not found:
            raise UserError(f"There are no runs in {root}. Name a run's folder, or a folder of runs.")
        for folder in found:
            if folder == root or not _MOVED_ASIDE.fullmatch(folder.name):
                folders.setdefault(folder.resolve(), folder)

    common = os.path.commonpath([os.path.dirname(os.path.abspath(folder)) for folder in folders.values()] or ["/"])
    runs, left_out = [], []
    for folder in folders.values():
        name = os.path.relpath(folder, common)
        summary = run_files.read_summary(folder)
        if summary.get("status") == "finished":
            runs.append(_read_run(folder, name, summary, split))
        else:
            left_out.append(name)
    if not runs:
        raise UserError(f"No run in {abbreviate(places)} has finished. `dtrain status` shows how far they are.")
    if left_out:
        log.warning(f"{len(left_out)} run(s) have not finished, and are left out: {abbreviate(left_out)}.")
    return runs


def _read_run(folder: Path, name: str, summary: dict[str, Any], split: str) -> StoredRun:
    if not (folder / "config.toml").is_file():
        raise UserError(
            f"{folder} has no config.toml, so its settings are unknown. Restore it, or name the other runs."
        )
    settings = stored(Config()) | read_recipe(folder / "config.toml")  # an older run lacks the newer settings
    derived = set(settings.pop("derived"))
    header = checkpoint.peek(folder)
    recipe = header and (header["recipe"] or header.get("follows"))
    if header and recipe:
        derived |= settings.keys() - header["given"].keys()
    for key, value in settings.pop("model_args").items():
        settings[f"model_args.{key}"] = value
        if "model_args" in derived:
            derived.add(f"model_args.{key}")
    scores = summary.get("best" if split == "val" else "test") or {}
    return StoredRun(
        folder=folder,
        name=name,
        settings=settings,
        derived=frozenset(derived),
        recipe=recipe or None,
        scores={key: value for key, value in scores.items() if key not in _NOT_SCORES},
        best_by=summary.get("best_by") or settings.get("best_by", "loss"),
        best_mode=summary.get("best_mode") or settings.get("best_mode"),
        validated_on_test=header is not None and has_validated_on_test(header),
        facts=facts_of_experiment(header) if header else {},
    )
