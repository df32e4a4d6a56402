"""Copies of a user's own files, so that later edits do not change a run that is waiting in the queue.

Code, class lists and manifests are copied. Images and shards are not.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dtrain.config import Config
from dtrain.data.index.formats import is_manifest
from dtrain.runtime import user_code
from dtrain.runtime.files import output
from dtrain.runtime.seeding import digest

_DATA_SETTINGS = ("data", "val_data", "test_data")


def snapshot(config: Config, folder: Path) -> dict[str, Any]:
    """Copy the files that `config` names into `folder`, and return the settings that name the copies.

    The user's code must have been loaded already, because that shows which modules it imports.
    """

    def copy_code(reference: user_code.Reference) -> user_code.Reference:
        beside = [*reference.file.parent.glob("*.py"), *user_code.imported_beside(reference.file)]
        return reference._replace(file=_copy(reference.file, folder, [path for path in beside if path.is_file()]))

    changes = user_code.rewrite_references(vars(config), copy_code)
    for setting in ("classes", "teacher_classes"):
        if getattr(config, setting):
            changes[setting] = str(_copy(Path(getattr(config, setting)), folder))
    return changes | _copy_manifests(config, folder)


def _copy_manifests(config: Config, folder: Path) -> dict[str, str]:
    """Return the settings that name the copies.

    A copy needs `--data-root` to find its images, and a run has only one of those. So manifests whose images lie
    under different roots stay where they are.
    """
    manifests = {}
    for setting in _DATA_SETTINGS:
        value = getattr(config, setting)
        if value and is_manifest(value):
            manifests[setting] = Path(value)
    roots = {config.data_root or str(path.parent) for path in manifests.values()}
    if len(roots) != 1:
        return {}
    changes = {setting: str(_copy(path, folder)) for setting, path in manifests.items()}
    changes["data_root"] = roots.pop()
    return changes


def _copy(file: Path, folder: Path, companions: Sequence[Path] = ()) -> Path:
    """Copy `file` and its companions, in their layout, and return the copy of `file`.

    They go into a subfolder that is named for their contents, so a later submission never changes an earlier one's.
    """
    contents = {path.relative_to(file.parent): path.read_bytes() for path in (*companions, file)}
    names_and_contents: list[object] = []
    for name in sorted(contents):
        names_and_contents += [name, contents[name]]
    target = folder / digest(*names_and_contents)[:12]
    for name, data in contents.items():
        with output(target / name) as copy:
            copy.write(data)
    return target / file.name
