"""Building the model that `--model` names, with its pretrained weights loaded.

`--model` takes four kinds of name: a torchvision model (`resnet50`), dtrain's own `resnet9`, a timm model
(`timm/convnext_tiny`) or a function in a user's file (`net.py:make`). `constructors` has a function for each
kind, and `build_model` applies the settings that they share.
"""

from dataclasses import replace

import torchvision
from torch import nn

from dtrain.config import ResolvedConfig
from dtrain.config.values import height_width
from dtrain.errors import UserError, did_you_mean
from dtrain.models import constructors
from dtrain.models.drop_path import add_drop_path, remove_drop_path
from dtrain.models.head_and_stem import head_names
from dtrain.models.loading import load_what_fits
from dtrain.models.outputs import set_eval_flip
from dtrain.models.weights import Weights, check_timm_name
from dtrain.runtime import user_code


def check_name(name: str) -> None:
    """Refuse a `--model` that names nothing. It builds no model, so a typo is found before the data is scanned."""
    if name.startswith("timm/"):
        check_timm_name(name.removeprefix("timm/"))
        return
    known = ["resnet9", *torchvision.models.list_models(torchvision.models)]
    if name not in known and not user_code.split_reference(name):
        raise UserError(
            f"--model {name} is unknown.{did_you_mean(name, known)} "
            "It takes a torchvision name, resnet9, timm/NAME or file.py:function."
        )


def build_model(
    config: ResolvedConfig,
    outputs: int,
    shape: tuple[int, int, int],
    weights: Weights | None = None,
    new_head: bool = False,
    given: nn.Module | None = None,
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
    """
    name = config.model or ""
    is_timm = name.startswith("timm/")
    needs_download = weights is not None and weights.state is None

    if given is not None:
        model = given
        remove_drop_path(model)
    elif is_timm:
        sizes = {height_width(size) for size in (config.start_image_size, config.eval_image_size) if size}
        model = constructors.timm_model(
            name.removeprefix("timm/"),
            config,
            outputs,
            shape,
            pretrained=needs_download,
            takes_other_sizes=bool(sizes - {shape[1:]}),
        )
    elif user_code.split_reference(name):
        model = constructors.users_model(name, config, outputs, channels=shape[0])
    elif name == "resnet9":
        model = constructors.resnet9(config, outputs, channels=shape[0])
    else:
        model = constructors.torchvision_model(name, config, outputs, shape)
        if weights is not None and needs_download:
            weights = replace(weights, state=constructors.download_torchvision_state(name, weights.name))

    if weights is not None and weights.state is not None:
        renewed = head_names(model, outputs) if new_head else set()
        # A run of dtrain 0.1.0 may have started without its position embedding, and its checkpoint replaces it anyway.
        load_what_fits(model, weights, renewed, shape[1:], needs_positions=config.data_format != 1)
    if config.drop_path and not is_timm:  # timm's constructors take the rate themselves
        add_drop_path(model, config.drop_path)
    set_eval_flip(model, config.eval_flip)
    return model
