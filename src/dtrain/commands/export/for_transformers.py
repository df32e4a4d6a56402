"""A hub folder in transformers' form: the weights, a `config.json` with the classes, and the image processor's file."""

import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.commands.export.card import Snippet
from dtrain.commands.export.checks import OTHER_FORMATS
from dtrain.config import ResolvedConfig
from dtrain.errors import UserError, require
from dtrain.models.hub import image_processor
from dtrain.models.hub.of_transformers import TransformersModel, quiet_transformers, size_keywords
from dtrain.models.hub.repository import PROBLEM_TYPES

NAME = "transformers"
CHANNELS = (3,)  # a pipeline converts every image to RGB
CENTRE_CROP = "center-floor"


def takes(model: nn.Module) -> bool:
    """Whether `model` is one of the library's, as dtrain has built it or as the user has passed it in."""
    library = sys.modules.get("transformers")
    return isinstance(model, TransformersModel) or bool(library and isinstance(model, library.PreTrainedModel))


def save(folder: Path, model: nn.Module, config: ResolvedConfig, classes: list[str], outputs: int) -> None:
    """Write the model's files into `folder`."""
    classifier: Any = copy.deepcopy(getattr(model, "transformers_model", model))
    if isinstance(model, TransformersModel) and model.head is not None:
        raise UserError(
            f"transformers has no classifier for a {classifier.config.model_type}, so it cannot build this model's "
            f"head. {OTHER_FORMATS}"
        )
    settings = classifier.config
    settings.id2label = dict(enumerate(classes or [f"output_{index}" for index in range(outputs)]))
    settings.label2id = {name: index for index, name in settings.id2label.items()}
    settings.problem_type = PROBLEM_TYPES.get(config.task)
    _, height, width = config.eval_input_shape
    if size_keywords(classifier) and height == width:
        _fix_positions(classifier, height)
    with quiet_transformers():
        classifier.save_pretrained(folder)
    (folder / image_processor.FILE).write_text(json.dumps(image_processor.processor_config(config), indent=2) + "\n")


def _fix_positions(classifier: Any, side: int) -> None:
    """Store a vision transformer's position embedding at the run's size, since a `pipeline` would not resample it."""
    settings = getattr(classifier.config, "vision_config", classifier.config)
    for module in classifier.modules():
        if not hasattr(module, "interpolate_pos_encoding"):
            continue
        owner, name = module, "position_embeddings"
        if hasattr(module, "position_embedding"):  # CLIP's and SigLIP's is an `nn.Embedding`
            owner, name = module.position_embedding, "weight"
        old = getattr(owner, name, None)
        if old is None or not isinstance(settings.image_size, int):
            continue
        patch = settings.patch_size
        tokens = old.shape[-2] - (settings.image_size // patch) ** 2 + (side // patch) ** 2
        resampled = module.interpolate_pos_encoding(torch.zeros(1, tokens, old.shape[-1]), side, side)
        setattr(owner, name, nn.Parameter(resampled.reshape(*old.shape[:-2], tokens, -1).contiguous()))
        settings.image_size = side
        return


def load(folder: Path) -> Callable[[Tensor], Tensor]:
    """The model as transformers reads it from `folder`, and as a `pipeline` calls it."""
    transformers = require("transformers", "--format hub")

    def classify(images: Tensor) -> Tensor:
        try:
            with quiet_transformers():
                model = transformers.AutoModelForImageClassification.from_pretrained(folder, trust_remote_code=False)
            return model(pixel_values=images).logits
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"A pipeline of transformers' cannot run this model at the run's size of image ({str(error)[:150]}). "
                f"{OTHER_FORMATS}"
            ) from error

    return classify


def snippet() -> Snippet:
    """How the card loads the folder."""
    return Snippet(
        imports="from transformers import AutoImageProcessor, AutoModelForImageClassification",
        loading="""\
name = "."  # this folder, or "OWNER/NAME" on the hub
model = AutoModelForImageClassification.from_pretrained(name).eval()
classes = model.config.id2label
batch = AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt").pixel_values""",
        logits="model({batch}).logits",
    )
