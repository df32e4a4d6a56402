"""Building the model that `--model` names, with its pretrained weights loaded.

`--model` takes five kinds of name: a torchvision model (`resnet50`), dtrain's own `resnet9`, a timm model
(`timm/convnext_tiny`), a function in a user's file (`net.py:make`), or a repository on the Hugging Face hub or on disk
(`hf/facebook/dinov2-small`). `constructors` has a function for each of the first four, and `hub` builds the last.
`build_model` applies the settings that they share.
"""

import importlib.util
from dataclasses import replace

import torchvision
from torch import nn

from dtrain.config import ResolvedConfig
from dtrain.errors import UserError, did_you_mean, require
from dtrain.models import constructors, hub
from dtrain.models.checkpointing import remove_checkpointing
from dtrain.models.drop_path import add_drop_path, remove_drop_path
from dtrain.models.head_and_stem import head_names
from dtrain.models.hub import names
from dtrain.models.loading import check_same_blocks, load_what_fits
from dtrain.models.outputs import set_eval_flip
from dtrain.models.weights import Weights, check_timm_name
from dtrain.runtime import user_code


def check_name(name: str) -> None:
    """Refuse a `--model` that names nothing. It builds no model, so a typo is found before the data is scanned."""
    if names.is_repository(name) or user_code.split_reference(name):  # a trained run may have outlived its repository
        return
    meant = names.with_missing_prefix(name)
    if meant:
        raise UserError(f"--model {name} is unknown. Did you mean {meant}?")
    if name.startswith("timm/"):
        check_timm_name(name.removeprefix("timm/"))
        return
    known = ["resnet9", *torchvision.models.list_models(torchvision.models)]
    if name in known:
        return
    hint = did_you_mean(name, known)
    if importlib.util.find_spec("timm") and require("timm", "--model").is_model(name):
        hint = f" Did you mean timm/{name}?"
    raise UserError(
        f"--model {name} is unknown.{hint} "
        "It takes a torchvision name, resnet9, timm/NAME, hf/OWNER/NAME, a model's folder or file.py:function."
    )


def build_model(
    config: ResolvedConfig,
    outputs: int,
    shape: tuple[int, int, int],
    weights: Weights | None = None,
    new_head: bool = False,
    given: nn.Module | None = None,
    load: bool = True,
) -> nn.Module:
    """Construct the model, load its weights, and apply `--drop-path` and `--eval-flip`.

    Initial weights come from torch's global generator, so the caller seeds it first.

    Args:
        config: The model's name and settings.
        outputs: How many numbers the model gives for each image, such as the number of classes.
        shape: One input image's (channels, height, width).
        weights: Pretrained weights, or None to train from scratch.
        new_head: Leave the last layer as initialised, because `weights` were trained for other classes.
            Without it, every tensor of the model must be in `weights`.
        given: A model that the user built. It takes the place of `config.model`, and is changed in place.
        load: False if `weights` only describe the architecture, and the caller loads a checkpoint afterwards.
    """
    name = config.model or ""
    is_timm, is_repository = name.startswith("timm/"), names.is_repository(name)
    needs_download = weights is not None and weights.state is None
    if weights is not None and weights.outputs == 0 and not new_head:
        raise UserError(
            f"{weights.name} is a backbone, without a head. Fine-tune it with `dtrain train --pretrained`, or take "
            "its features with `dtrain predict --embeddings`."
        )

    if given is not None:
        model = given
        remove_drop_path(model)
        remove_checkpointing(model)
    elif is_repository:
        model, weights = hub.build(config, outputs, shape, weights, new_head)
    elif is_timm:
        in_timm = name.removeprefix("timm/")
        model = constructors.timm_model(in_timm, config, outputs, shape, pretrained=needs_download)
        if needs_download and config.model_args:
            published = constructors.timm_model(in_timm, replace(config, model_args={}), outputs, shape, False)
            check_same_blocks(model, published, name)
    elif user_code.split_reference(name):
        model = constructors.users_model(name, config, outputs, channels=shape[0])
    elif name == "resnet9":
        model = constructors.resnet9(config, outputs, channels=shape[0])
    else:
        model = constructors.torchvision_model(name, config, outputs, shape)
        if weights is not None and needs_download:
            weights = replace(weights, state=constructors.download_torchvision_state(name, weights.name))

    if load and weights is not None and weights.state is not None:
        renewed = head_names(model, outputs) if new_head else set()
        load_what_fits(model, weights, renewed, shape[1:], config.freeze_backbone)
    if config.drop_path and not (is_timm or is_repository):  # those constructors take the rate themselves
        add_drop_path(model, config.drop_path)
    set_eval_flip(model, config.eval_flip)
    return model
