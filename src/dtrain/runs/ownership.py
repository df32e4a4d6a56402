"""Telling a run's files from the user's own, in a folder that `--out` names.

A run writes files with common names, such as `config.toml` and `checkpoints/best.pt`. It may replace or move one only
if a run wrote it.
"""

import json
import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtrain.errors import UserError, abbreviate
from dtrain.runs import checkpoint, run_files

_WRITTEN_BY_TRAINING = ("config.toml", "metrics.jsonl", "log.txt", "tensorboard", "summary.json")
_WRITTEN_BY_OTHER_COMMANDS = ("eval", "export", "replay", "profile", "hangs")
_STDOUT, _STDERR = 1, 2


def holds_a_run(folder: Path) -> bool:
    """Whether a run has started in `folder`. Any one sign will do, since a crash or the user may remove the others."""
    if run_files.starts_of(folder) or _is_runs_summary(_json_in(folder / "summary.json")):
        return True
    # A config.toml alone proves nothing: users copy a run's, and edit it into a recipe.
    has_runs_layout = (folder / "log.txt").is_file() and (folder / "checkpoints").is_dir()
    if has_runs_layout and {"format", "best_by"} <= _toml_in(folder / "config.toml").keys():
        return True
    return checkpoint.peek(folder) is not None


def refuse_users_files(folder: Path) -> None:
    """Stop if training in `folder` would replace, change or delete a file that no run wrote."""
    if holds_a_run(folder):
        at_risk = _plainly_the_users(folder)
    else:
        candidates = [folder / name for name in _WRITTEN_BY_TRAINING] + checkpoint.files_in(folder)
        at_risk = [path for path in candidates if _has_content(path) and not _receives_our_output(path)]
    if at_risk:
        names = abbreviate((path.relative_to(folder) for path in at_risk), most=8)
        raise UserError(
            f"{folder} has files that are no run's, and a run would write over them: {names}. "
            "Choose another --out, or move them elsewhere."
        )


def files_of_run(folder: Path) -> list[Path]:
    """The files and folders of the run that `folder` holds. Those that prove it a run's come last."""
    checkpoints = checkpoint.files_in(folder)
    with suppress(OSError):
        if set((folder / "checkpoints").iterdir()) == set(checkpoints):  # nothing of the user's is among them
            checkpoints = [folder / "checkpoints"]
    others = [folder / name for name in (*_WRITTEN_BY_OTHER_COMMANDS, *_WRITTEN_BY_TRAINING)]
    return [path for path in checkpoints + others if path.exists()]


def _plainly_the_users(folder: Path) -> list[Path]:
    """The files in a run's folder that are whole, but not in a run's form. A damaged one is taken for the run's."""
    found = []
    settings = _toml_in(folder / "config.toml")
    if settings and "format" not in settings:
        found.append(folder / "config.toml")
    summary = _json_in(folder / "summary.json")
    if summary and "status" not in summary:
        found.append(folder / "summary.json")
    report = _json_in(folder / "metrics.jsonl", first_line_only=True)
    if report and not {"step", "epoch"} <= report.keys():
        found.append(folder / "metrics.jsonl")
    for name in ("last.pt", "best.pt"):
        if checkpoint.is_another_programs(folder / "checkpoints" / name):
            found.append(folder / "checkpoints" / name)
    return found


def _is_runs_summary(summary: dict[str, Any]) -> bool:
    return {"format", "status", "starts"} <= summary.keys()


def _json_in(path: Path, first_line_only: bool = False) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return dict(json.loads(file.readline() if first_line_only else file.read()))
    except (OSError, ValueError, TypeError):
        return {}


def _toml_in(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return {}


def _has_content(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0


def _receives_our_output(path: Path) -> bool:
    """Whether the command ends in `> path`, as in `dtrain --out run > run/log.txt`."""
    for descriptor in (_STDOUT, _STDERR):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
    return False
