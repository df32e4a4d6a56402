"""A hub folder in timm's form: `model.safetensors`, and a `config.json` with the classes and the preprocessing."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torchvision
from torch import Tensor, nn

from dtrain.commands.export.card import Snippet
from dtrain.commands.export.checks import OTHER_FORMATS
from dtrain.commands.export.single_file import separate_tensors
from dtrain.config import ResolvedConfig
from dtrain.errors import UserError
from dtrain.models.hub.names import without_location
from dtrain.models.hub.of_timm import model_keywords
from dtrain.models.hub.repository import PROBLEM_TYPES

NAME = "timm"
CHANNELS = (1, 3)
CENTRE_CROP = "center"


def save(folder: Path, model: nn.Module, config: ResolvedConfig, classes: list[str], outputs: int) -> None:
    """Write the model's files into `folder`."""
    architecture, model_args = _architecture(model, config)
    model_args = model_keywords(model_args)  # the others hold local paths
    registered = timm.get_pretrained_cfg(architecture)
    channels, *trained_size = config.input_shape
    if channels != 3:
        model_args["in_chans"] = channels
    if getattr(registered, "fixed_input_size", False):
        model_args.setdefault("img_size", trained_size)
    takes_any_size = getattr(model, "dynamic_img_size", False)
    if takes_any_size:
        model_args["dynamic_img_size"] = True

    about: dict[str, Any] = {"architecture": architecture, "num_classes": outputs}
    if config.task in PROBLEM_TYPES:  # timm has no word for it, and passes over transformers'
        about["problem_type"] = PROBLEM_TYPES[config.task]
    if classes:
        about["label_names"] = classes
    if model_args:
        about["model_args"] = model_args
    about["pretrained_cfg"] = {
        "input_size": config.eval_input_shape,
        "fixed_input_size": getattr(registered, "fixed_input_size", False) and not takes_any_size,
        "interpolation": config.interpolation,
        "crop_pct": config.crop_pct,
        "crop_mode": config.crop_mode.removesuffix("-floor"),
        "mean": config.mean,
        "std": config.std,
        "num_classes": outputs,
        "first_conv": getattr(registered, "first_conv", None),
        "classifier": getattr(registered, "classifier", None),
    }
    (folder / "config.json").write_text(json.dumps(about, indent=2) + "\n")
    safetensors.torch.save_file(separate_tensors(model), folder / "model.safetensors")


def _architecture(model: nn.Module, config: ResolvedConfig) -> tuple[str, dict[str, Any]]:
    """timm's name for the model, and its keywords. timm also builds some of torchvision's, such as ResNets."""
    if hasattr(model, "hub_config"):
        described = json.loads(str(model.hub_config))
        return described["architecture"].partition(".")[0], described["model_args"] | config.model_args
    if config.model.startswith("timm/"):
        return config.model.removeprefix("timm/").partition(".")[0], dict(config.model_args)
    of_timm = getattr(model, "pretrained_cfg", {}).get("architecture")  # the user's own call of timm.create_model
    if of_timm:
        return of_timm, {}
    is_torchvisions = config.model in torchvision.models.list_models(torchvision.models)
    if is_torchvisions and timm.is_model(config.model):
        return config.model, dict(config.model_args)
    raise UserError(f"Neither timm nor transformers can build {without_location(config.model)}. {OTHER_FORMATS}")


def load(folder: Path) -> Callable[[Tensor], Tensor]:
    """The model as timm reads it from `folder`."""
    try:
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    except (RuntimeError, TypeError, KeyError) as error:
        raise UserError(f"timm's model of this name does not take the run's weights. {OTHER_FORMATS}") from error


def snippet() -> Snippet:
    """How the card loads the folder."""
    return Snippet(
        imports="import timm.data",
        loading="""\
model = timm.create_model("local-dir:.", pretrained=True).eval()  # this folder, or "hf-hub:OWNER/NAME"
classes = model.pretrained_cfg.get("label_names")
batch = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]""",
        logits="model({batch})",
    )
