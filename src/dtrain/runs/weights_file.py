"""Reading a weights file that is no dtrain checkpoint: finding its tensors, and the input that they expect."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from dtrain.config import Config
from dtrain.config.values import flag, is_placeholder, size
from dtrain.data.index.class_list import read_classes
from dtrain.errors import UserError, abbreviate
from dtrain.models import hub
from dtrain.models.hub import of_timm
from dtrain.models.hub.names import is_repository
from dtrain.models.hub.repository import read_json
from dtrain.models.prefixes import is_moving_average
from dtrain.models.weights import Weights, of_architecture
from dtrain.runs import pickling
from dtrain.runtime import user_code
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest

# The keys under which training scripts save a model's `state_dict`. The first that a file has is taken.
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module", "weights")
_DEEPEST_NESTING = 3
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")

StateDict = dict[str, Tensor]


def in_hub_folder(folder: Path) -> Path | None:
    """The weights file in `folder`, if that is a download from the Hugging Face hub and not a run."""
    if (folder / "checkpoints").is_dir():
        return None
    return next((folder / name for name in _HUB_FILES if (folder / name).is_file()), None)


def load(path: Path) -> tuple[bytes, Mapping[str, Any]]:
    """The file's bytes, and what it holds. Objects such as a script's arguments are skipped, and never unpickled."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read --pretrained {path}: {error.strerror}. Check the path.") from None
    try:
        if path.suffix == ".safetensors":
            return data, safetensors.torch.load(data)
        return data, {**pickling.load(data, skip_objects=True)}
    except MemoryError:
        raise
    except Exception as error:  # both readers raise nearly anything on damaged input
        raise UserError(
            f"--pretrained {path} is damaged, or holds objects besides tensors, which dtrain will not unpickle "
            f"({type(error).__name__}). Save only the model's state_dict()."
        ) from None


def describe(path: Path, data: bytes, contents: Mapping[str, Any], config: Config) -> Weights:
    """The weights in the file `path`, given what `load` returned for it.

    Their preprocessing comes from the first of these that exists: the description in a dtrain export, timm's
    `config.json` beside the file, and the published weights of the architecture that `--model` names.
    """
    bare = Weights(str(path), state=_state_dict_in(contents, path), digest=digest(data))
    described = _from_export(path, data) or _from_hub_config(path, config) or _from_architecture(data, config)
    if described is None:
        return bare

    taken = {name: value for name, value in described.preprocessing.items() if getattr(config, name) is None}
    if taken:
        flags = " ".join(f"{flag(name)} {_as_typed(name, value)}" for name, value in taken.items())
        log.info(f"Preprocessing for {path}, from {described.name}: {flags}")
    return replace(described, name=bare.name, state=bare.state, digest=bare.digest)


def as_named_by_user(weights: Weights, config: Config) -> Weights:
    """A repository's `weights`, without their class names if `--classes` has other words for the same outputs.

    A list that has the repository's names in other places renames nothing. Its classes are matched by name.
    """
    stated, listed = weights.classes or (), read_classes(config.classes) or ()
    if len(stated) != len(listed):
        return weights
    moved = {name for name, theirs in zip(listed, stated, strict=True) if name != theirs} & set(stated)
    return weights if moved else replace(weights, classes=None)


def _as_typed(name: str, value: Any) -> str:
    if name == "image_size":
        value = size(value)
        return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
    if isinstance(value, tuple):
        return " ".join(f"{number:g}" for number in value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def _state_dict_in(contents: Mapping[str, Any], path: Path) -> StateDict:
    found = _state_dicts(contents, ())
    if not found:
        raise UserError(
            f"--pretrained {path} has no state_dict. If it holds a whole model, dtrain will not unpickle that. "
            "Save only the model's state_dict()."
        )
    names = {keys: "".join(f"[{key!r}]" for key in keys) or "its top level" for keys in found}
    trained = [keys for keys in found if not any(map(is_moving_average, keys))] or list(found)
    usual = [keys for keys in trained if keys and keys[-1] in _USUAL_KEYS and _is_usual_place(keys, trained)]
    if usual:
        chosen = min(usual, key=lambda keys: (len(keys), _USUAL_KEYS.index(keys[-1])))
    elif () in trained and len(found[()]) > len(contents) / 2:
        chosen = ()
    else:
        nested = [keys for keys in trained if keys] or trained
        if len(nested) > 1:
            raise _several(path, (names[keys] for keys in nested))
        (chosen,) = nested

    twins = [keys for keys in trained if found[keys].keys() == found[chosen].keys()]
    if len(twins) > 1:
        raise _several(path, (names[keys] for keys in twins))
    if chosen:
        others = [names[keys] for keys in found if keys and keys != chosen]
        left = f", and not from {abbreviate(others)}" if others else ""
        log.info(f"Taking the weights in {path} from {names[chosen]}{left}.")
    return found[chosen]


def _several(path: Path, places: Iterable[str]) -> UserError:
    return UserError(
        f"--pretrained {path} holds several sets of weights: {abbreviate(places)}. Save the one that you mean in a "
        "file of its own, and give that to --pretrained."
    )


def _is_usual_place(keys: tuple[str, ...], rivals: list[tuple[str, ...]]) -> bool:
    """`["teacher"]["state_dict"]` is no better a guess than `["student"]["state_dict"]`."""
    return len(keys) == 1 or [other[-1:] for other in rivals].count(keys[-1:]) == 1


def _state_dicts(contents: Mapping[Any, Any], keys: tuple[str, ...]) -> dict[tuple[str, ...], StateDict]:
    """Every mapping from names to tensors in `contents`, by the keys that lead to it.

    An optimizer's state is keyed by numbers, and a record of scores has only scalars, so neither is among them.
    """
    named = {key: value for key, value in contents.items() if isinstance(key, str)}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    found = {}
    if any(tensor.ndim > 0 and tensor.is_floating_point() for tensor in tensors.values()):
        found[keys] = tensors
    if len(keys) < _DEEPEST_NESTING:
        for key, value in named.items():
            if isinstance(value, Mapping):
                found |= _state_dicts(value, (*keys, key))
    return found


def description_in(export: Path) -> dict[str, Any]:
    """The description in a safetensors file that `describe` has found to be an export."""
    with safetensors.safe_open(export, "pt") as file:
        return json.loads(file.metadata()["dtrain"])


def _from_export(path: Path, data: bytes) -> Weights | None:
    """`dtrain export` stores a JSON description among the metadata of a safetensors file."""
    if path.suffix != ".safetensors":
        return None
    header_length = int.from_bytes(data[:8], "little")
    metadata = json.loads(data[8 : 8 + header_length]).get("__metadata__") or {}
    if "dtrain" not in metadata:
        return None
    try:
        about = json.loads(metadata["dtrain"])
        channels, height, width = about["input_shape"]
        preprocessing = {name: about[name] for name in ("crop_pct", "crop_mode", "interpolation")}
        preprocessing |= {"mean": tuple(about["mean"]), "std": tuple(about["std"]), "image_size": size((height, width))}
        if channels != 3:
            preprocessing["channels"] = channels
        if about.get("pixel_range"):
            preprocessing["pixel_range"] = tuple(about["pixel_range"])
        made_with = {name: about[name] for name in ("task", "eval_flip")}
        made_with["eval_transform"] = about.get("eval_transform")
        # The export has only the name of a user's file, and a file of that name here may be any other.
        if not user_code.split_reference(about["model"]) and not is_placeholder(about["model"]):
            made_with |= {"model": about["model"], "model_args": about["model_args"]}
        classes = about["classes"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"The description in {path} is damaged ({error!r}). Export the run again.") from None
    outputs = about.get("outputs") or len(classes) or 1
    return Weights(
        "its own description",
        preprocessing,
        outputs=outputs,
        classes=classes,
        made_with=made_with,
        hub_config=about.get("hub_config"),
    )


def _from_hub_config(path: Path, config: Config) -> Weights | None:
    """A repository has each weights file with a `config.json` beside it."""
    try:
        about = read_json(path.with_name("config.json"))
    except UserError:
        if path.name in _HUB_FILES and path.with_name("config.json").exists():
            raise
        return None
    if not isinstance(about.get("architecture"), str):
        if "model_type" in about and path.name in _HUB_FILES:
            raise UserError(
                f"{path.parent} holds a model of transformers'. Give --model {path.parent.absolute()}, without "
                "--pretrained. For a model of your own, give --pretrained a copy of the file in another folder."
            )
        return None
    architecture = about["architecture"].partition(".")[0]
    named_architecture = (config.model or "").removeprefix("timm/").partition(".")[0]
    if path.name not in _HUB_FILES and architecture != named_architecture:  # it describes some other file
        return None
    described = as_named_by_user(hub.describe(str(path.parent.absolute())), config)
    model = {"model": f"timm/{architecture}", "model_args": of_timm.architecture_only(about)["model_args"]}
    return replace(described, made_with={**described.made_with, **model})


def _from_architecture(data: bytes, config: Config) -> Weights | None:
    model = config.model or "resnet18"
    like = hub.describe(model) if is_repository(model) else of_architecture(model, hashlib.sha256(data).hexdigest())
    if like is None:
        return None
    name = f"the published {model}" if "/" in model else f"the published {model} ({like.name})"
    return replace(like, name=name, outputs=None, classes=None, made_with={})
