"""Repositories in transformers' form, whose `config.json` names a `model_type`."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.config import ResolvedConfig
from dtrain.errors import UserError, did_you_mean, require
from dtrain.models.hub.image_processor import describe_input
from dtrain.models.hub.repository import Repository, unreadable_weights
from dtrain.models.loading import in_blocks_of
from dtrain.models.weights import Weights

_OF_THE_HEAD = ("id2label", "label2id", "num_labels", "problem_type")
# With these, or with a private key, a config could have transformers fetch code: a class, a kernel or a quantiser.
_LOADS_CODE = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation", "quantization_config")
_OF_ONE_USE = ("dtype", "torch_dtype", "return_dict", "torchscript", "transformers_weights")


class TransformersModel(nn.Module):
    """One of transformers' models, as a function from images to logits.

    Attributes:
        transformers_model: Its classifier, such as a `Dinov2ForImageClassification`. Where transformers has none for
            an architecture, as for DINOv3, this is the backbone.
        head: In that case, a linear layer on the backbone's pooled output. Otherwise None.
    """

    def __init__(self, transformers_model: nn.Module, outputs: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.transformers_model = transformers_model
        self.keywords = size_keywords(transformers_model)
        for name, parameter in self.named_parameters():
            if name.endswith("mask_token"):  # only pretraining uses it, and an unused parameter slows DDP down
                parameter.requires_grad_(False)

        self.head = None
        if not _is_classifier(type(transformers_model).__name__):
            with torch.no_grad():
                self.head = nn.Linear(self.eval()._pooled(torch.zeros(1, *shape)).shape[1], outputs)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        """Map images, [batch, channels, height, width], to logits, [batch, outputs]."""
        if self.head is None:
            return self.transformers_model(pixel_values=images, **self.keywords).logits
        return self.head(self._pooled(images))

    def _pooled(self, images: Tensor) -> Tensor:
        output = self.transformers_model(pixel_values=images, **self.keywords)
        if output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        features = output.last_hidden_state
        if features.ndim == 4:  # a map, [batch, features, height, width], and not a sequence of tokens
            return features.mean(dim=(2, 3))
        return features.mean(dim=1)


def size_keywords(transformers_model: nn.Module) -> dict[str, bool]:
    """What a vision transformer must be called with to take any size of image, and not only its pretraining's."""
    takes_images = getattr(transformers_model, "vision_model", transformers_model)  # CLIP passes keywords on to it
    if "interpolate_pos_encoding" in inspect.signature(takes_images.forward).parameters:
        return {"interpolate_pos_encoding": True}
    return {}


def architecture_only(hub_config: dict[str, Any]) -> dict[str, Any]:
    """The part of a `config.json` that says what to build. A config may hold others, such as a `vision_config`."""
    kept = {}
    for name, value in hub_config.items():
        if not name.startswith("_") and name not in (*_OF_THE_HEAD, *_LOADS_CODE, *_OF_ONE_USE):
            kept[name] = architecture_only(value) if isinstance(value, dict) else value
    return kept


def describe(repository: Repository) -> Weights:
    """The preprocessing and the classes that the repository states. A backbone has 0 outputs."""
    about = repository.config
    _model_class(_library_config(architecture_only(about), repository.name), repository.name)
    outputs, classes = 0, None
    if any(map(_is_classifier, about.get("architectures") or ())):
        names = about.get("id2label") or {}
        outputs = len(names) or about.get("num_labels", 2)  # transformers leaves out what equals its default
        classes = [str(names.get(str(index), f"LABEL_{index}")) for index in range(outputs)]
        if f"LABEL_{outputs - 1}" in classes:  # its stand-in for a class without a name
            classes = None
    described = describe_input(repository)
    if described.preprocessing and about.get("num_channels", 3) != 3:
        described = replace(described, preprocessing={**described.preprocessing, "channels": about["num_channels"]})
    return replace(described, outputs=outputs, classes=classes)


def build(
    hub_config: dict[str, Any],
    config: ResolvedConfig,
    outputs: int,
    shape: tuple[int, int, int],
    weights: Weights | None,
    new_head: bool,
) -> tuple[nn.Module, Weights | None]:
    """The model with random weights, and the weights that are to be loaded into it."""
    name = config.model
    settings = _library_config(hub_config, name)
    model_class = _model_class(settings, name)
    settings.num_labels = outputs
    _apply_flags(getattr(settings, "vision_config", settings), config, channels=shape[0])
    try:
        model = TransformersModel(model_class(settings), outputs, shape)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"--model {name} cannot be built: {error} Check --image-size and --model-args.") from error
    if weights is not None and weights.state is None:
        weights = replace(weights, state=_published_state(Repository(name), model_class, weights.outputs))
    return model, weights


def _is_classifier(class_name: str) -> bool:
    return "ForImageClassification" in class_name


def _library_config(hub_config: dict[str, Any], name: str) -> Any:
    transformers = require("transformers", f"--model {name}")
    model_type = hub_config["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"--model {name} is a {model_type}, which this transformers does not have, and dtrain runs no code from a "
            "model's repository. Try `pip install --upgrade transformers`, or build it in a file.py:function."
        )
    if hub_config.get("backbone") or hub_config.get("backbone_config"):  # its config alone may start a download
        raise _not_for_images(name, model_type)
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(hub_config))
    except Exception as error:  # each config class checks its values in its own way
        raise UserError(f"--model {name}: transformers refuses its config.json ({str(error)[:200]}).") from None


def _model_class(settings: Any, name: str) -> Any:
    """The architecture's classifier if transformers has one, or else its backbone."""
    transformers = require("transformers", f"--model {name}")
    for mapping in (transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, transformers.MODEL_MAPPING):
        if type(settings) not in mapping:
            continue
        found = mapping[type(settings)]
        choices = found if isinstance(found, tuple | list) else [found]  # DeiT has one with a second head
        chosen = next((one for one in choices if one.__name__ in (settings.architectures or ())), choices[0])
        if chosen.main_input_name == "pixel_values" and not getattr(settings, "is_encoder_decoder", False):
            return chosen
    raise _not_for_images(name, settings.model_type)


def _not_for_images(name: str, model_type: str) -> UserError:
    return UserError(f"--model {name} is a {model_type}, which is no image classifier or backbone. Choose another.")


def _apply_flags(settings: Any, config: ResolvedConfig, channels: int) -> None:
    """Change transformers' config as the run's settings ask."""
    if hasattr(settings, "num_channels"):
        settings.num_channels = channels
    if hasattr(settings, "mask_ratio"):  # a masked autoencoder would otherwise hide most of each image
        settings.mask_ratio = 0.0
    if config.drop_path:
        if not hasattr(settings, "drop_path_rate"):
            raise UserError(f"--drop-path: transformers' {settings.model_type} has none. Try its timm/ version.")
        settings.drop_path_rate = config.drop_path
    for key, value in config.model_args.items():
        if not hasattr(settings, key):
            hint = did_you_mean(key, settings.to_dict())
            raise UserError(f"--model-args: the config of {config.model} has no setting {key}.{hint}")
        setattr(settings, key, value)


def _published_state(repository: Repository, model_class: Any, outputs: int | None) -> dict[str, Tensor]:
    """The repository's tensors under the names that the model has.

    transformers renames tensors as it loads them, so they are taken out of a model that it has loaded.
    """
    repository.weights_files()
    settings = _library_config(architecture_only(repository.config), repository.name)
    settings.num_labels = outputs or 1
    try:
        with quiet_transformers():
            original, report = model_class.from_pretrained(
                repository.folder, config=settings, dtype=torch.float32, weights_only=True, output_loading_info=True
            )
    except MemoryError:
        raise
    except Exception as error:
        raise unreadable_weights(repository, error) from None
    state = {name: tensor for name, tensor in original.state_dict().items() if name not in report["missing_keys"]}
    # transformers drops the blocks for which its config has no place. With stand-ins for them, loading refuses.
    state |= dict.fromkeys(in_blocks_of(state, report["unexpected_keys"]), torch.empty(0))
    return {f"transformers_model.{name}": tensor for name, tensor in state.items()}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' progress bars and reports, which every rank would print. dtrain has its own report."""
    logging = require("transformers.utils.logging", "This model")
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
