"""The rule that no command replaces its own input, nor that of the run which it works on."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dtrain.config.values import flag
from dtrain.data.index.folder.listing import own_names
from dtrain.data.index.table import is_image_name
from dtrain.errors import UserError
from dtrain.models.hub.names import folder_of
from dtrain.runtime import user_code

_DATA = ("data", "val_data", "test_data", "data_root")
_OTHER_PATHS = ("classes", "pretrained", "resume_from", "teacher", "teacher_classes")
# What is read in a folder, by its path there. The folder may hold outputs too, as that of `--data .` does.
_OF_A_RUN = re.compile(r"checkpoints/.*|config\.toml|summary\.json|log\.txt|(metrics|dtrain-events)\.jsonl")
_OF_A_MODEL = re.compile(r"[^/]*(config\.json|index\.json|\.safetensors|\.bin)")
_OF_DATA = re.compile(
    r".*\.(tar|tar\.\w+|tgz|zip|parquet|beton)"
    r"|.*(metadata\.(csv|jsonl)|(index|info|sizes)\.json|annotations\.txt|solution\.csv)"
)


def refuse_to_replace(
    targets: Iterable[Path], *settings: Mapping[str, Any], run: str | os.PathLike[str] | None = None
) -> None:
    """Raise `UserError` if writing one of `targets` would replace an input, under whatever name or link.

    Args:
        targets: The files that the command writes, and the folders that it replaces whole.
        settings: The command's, such as `vars(config)`, and those that the run has stored.
        run: The run's folder, checkpoint or weights file that the command reads.
    """
    existing = {path: Path(os.path.realpath(path)) for path in targets if os.path.exists(path)}
    inputs = [("the run", Path(run).expanduser(), False)] if run else []
    inputs += [found for one in settings for found in _inputs_in(one)]
    for what, path, is_data in inputs:
        for typed, target in existing.items():
            if os.path.exists(path) and _would_replace(target, path.resolve(), is_data):
                raise UserError(f"{typed} is an input ({what}: {path}), and would be replaced. Choose another --out.")


def _inputs_in(settings: Mapping[str, Any]) -> Iterator[tuple[str, Path, bool]]:
    """The flag and the path of each input, and whether it is data."""
    for name, value in settings.items():
        for text in value if isinstance(value, list | tuple) else [value]:
            if not text or not isinstance(text, str):
                continue
            if reference := user_code.split_reference(text):
                yield flag(name), reference.file, False
            elif name in _DATA:
                yield from ((flag(name), path, True) for path in _places_of_data(text))
            elif name in ("model", "teacher") and (folder := folder_of(text)):
                yield flag(name), folder, False
            elif name in _OTHER_PATHS:
                yield flag(name), Path(os.path.expanduser(text)), False


def _places_of_data(text: str) -> Iterator[Path]:
    """The files and folders that `text` names. A pattern stands for its folder, and a place in an archive for that."""
    for part in {text, *re.split("::|,", text)}:
        path = Path(os.path.expanduser(part))
        yield next(filter(os.path.isfile, path.parents), path)
        if not os.path.exists(path) and re.search(r"[*?{\[]", path.name):
            yield path.parent


def _would_replace(target: Path, source: Path, is_data: bool) -> bool:
    if source.is_relative_to(target) or source.samefile(target):
        return True
    if source.parent.name == "checkpoints":  # the rest of its run goes with it
        source = source.parent.parent
    if not target.is_relative_to(source):
        return False
    inside = target.relative_to(source).as_posix()
    if is_data and is_image_name(inside):
        return target.name not in own_names(os.listdir(target.parent))
    if is_data:
        return bool(_OF_DATA.fullmatch(inside))
    if (source / "checkpoints").is_dir():
        return bool(_OF_A_RUN.fullmatch(inside)) or inside == "checkpoints"
    return bool(_OF_A_MODEL.fullmatch(inside))
