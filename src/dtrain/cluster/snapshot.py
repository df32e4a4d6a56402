"""Copies of a user's own files, so that later edits do not change a queued run."""

import os
import sys
from pathlib import Path
from typing import Any

from dtrain.config import Config
from dtrain.data.sources import shards
from dtrain.runtime import user_code
from dtrain.runtime.files import output
from dtrain.runtime.seeding import digest


def snapshot(config: Config, folder: Path) -> dict[str, Any]:
    """The settings that now name copies in `folder`. The user's code must have been loaded already."""
    changes: dict[str, Any] = {}
    manifests = {
        name: Path(v) for name in ("data", "val_data", "test_data") if _is_manifest(v := getattr(config, name))
    }
    changes |= user_code.rewrite_references(
        vars(config), lambda own: own._replace(file=_copy(own.file, _imported_beside(own.file), folder))
    )
    if config.classes:
        changes["classes"] = str(_copy(Path(config.classes), [], folder))
    # A copied manifest needs --data-root to find its images, and there is only one of that.
    roots = {config.data_root or str(path.parent) for path in manifests.values()}
    if len(roots) == 1:
        changes |= {name: str(_copy(path, [], folder)) for name, path in manifests.items()} | {"data_root": roots.pop()}
    return changes


def _is_manifest(value: str | None) -> bool:
    return bool(
        value and os.path.isfile(value) and not value.lower().endswith(".beton") and not shards.names_shards(value)
    )


def _imported_beside(file: Path) -> list[Path]:
    """The user's modules that are loaded from this file's folder, and all scripts next to it."""
    found = set(file.parent.glob("*.py"))
    for name, module in list(sys.modules.items()):
        path = Path(vars(module).get("__file__") or "") if hasattr(module, "__dict__") else Path()
        package = file.parent / name.partition(".")[0]
        if path.suffix == ".py" and path.is_relative_to(package) and package.name != "dtrain":
            found.add(path)
    return sorted(path for path in found if path.is_file())


def _copy(file: Path, companions: list[Path], folder: Path) -> Path:
    contents = {path.relative_to(file.parent): path.read_bytes() for path in (*companions, file)}
    target = folder / digest(*(part for item in sorted(contents.items()) for part in item))[:12]
    for name, data in contents.items():
        with output(target / name) as copy:
            copy.write(data)
    return target / file.name
