"""The values of `--model` that name a repository.

hf/OWNER/NAME, timm/hf-hub:OWNER/NAME    on the hub; `@REVISION` may follow
timm/local-dir:DIR, or just DIR          on disk
"""

import os
import re
from pathlib import Path

import torchvision

from dtrain.config import ModelConfig
from dtrain.errors import UserError
from dtrain.runtime import user_code

OWN_MODELS = ("resnet9", "airbench")
_HUB_PREFIXES = ("hf/", "timm/hf-hub:")
_FOLDER_PREFIX = "timm/local-dir:"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_TIMM_WITH_TAG = re.compile(r"timm/\w+\.[\w-]+")


def is_repository(name: str) -> bool:
    """Whether `name` has one of the forms above. A folder counts even if it is gone, as a trained run's may be."""
    if user_code.split_reference(name):
        return False
    return name.startswith(_HUB_PREFIXES) or folder_of(name) is not None


def pretrained_of(config: ModelConfig) -> bool | str:
    """The value of `--pretrained`. By default it is on for a model that is named with its weights.

    A repository is such a name, and so is timm's with a tag: `timm/resnet18.a1_in1k`, but not `timm/resnet18`.
    """
    if config.pretrained is not None:
        return config.pretrained
    name = config.model or ""
    return is_repository(name) or bool(_TIMM_WITH_TAG.fullmatch(name))


def folder_of(name: str) -> Path | None:
    """The folder that `name` stands for, or None if it names none. A built-in name wins over a folder of that name."""
    if name.startswith(_FOLDER_PREFIX):
        return Path(os.path.expanduser(name.removeprefix(_FOLDER_PREFIX)))
    if name.startswith((*_HUB_PREFIXES, "timm/")) or user_code.split_reference(name):
        return None
    if name in (*OWN_MODELS, *torchvision.models.list_models(torchvision.models)):
        return None
    if name.startswith(("/", "./", "../", "~")) or os.path.isdir(name):
        return Path(os.path.expanduser(name))
    return None


def hub_id(name: str) -> tuple[str, str | None]:
    """The `OWNER/NAME` and the revision of a repository on the hub."""
    prefix = next(prefix for prefix in _HUB_PREFIXES if name.startswith(prefix))
    rest = name.removeprefix(prefix).removesuffix("/")
    if not _HUB_ID.fullmatch(rest):
        raise UserError(
            f"--model {name}: write {prefix}OWNER/NAME, as in the address of the model's page. "
            "For a folder on disk, give its path, such as ./my-model."
        )
    repository, _, revision = rest.partition("@")
    return repository, revision or None


def absolute(name: str) -> str:
    """`name`, such that it works from any folder."""
    folder = folder_of(name)
    if folder is None:
        return name
    prefix = _FOLDER_PREFIX if name.startswith(_FOLDER_PREFIX) else ""
    return prefix + os.path.abspath(folder)


def without_location(name: str) -> str:
    """`name` as it is shown on another machine, where the place of a file or folder means nothing."""
    if user_code.split_reference(name):
        return Path(name).name
    folder = folder_of(name)
    return f"./{folder.name}" if folder else name
