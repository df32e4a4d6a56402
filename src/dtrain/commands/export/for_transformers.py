"""A hub folder in transformers' form: the weights, a `config.json` with the classes, and the image processor's file."""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtrain.commands.export.card import Snippet
from dtrain.config import ResolvedConfig
from dtrain.errors import UserError, require
from dtrain.models.hub import image_processor
from dtrain.models.hub.of_transformers import TransformersModel, quiet_transformers, size_keywords

NAME = "transformers"
CROP_MODES = ("center-floor", "squash")
_PROBLEM_TYPES = {"multi-label": "multi_label_classification", "regression": "regression"}
_WITH_FIXED_POSITIONS = ("vit", "deit", "ijepa", "vit_msn")


def save(folder: Path, model: TransformersModel, config: ResolvedConfig, classes: list[str], outputs: int) -> None:
    """Write the model's files into `folder`."""
    classifier: Any = copy.deepcopy(model.transformers_model)
    if model.head is not None:
        raise UserError(
            f"transformers has no classifier for a {classifier.config.model_type}, so it cannot build this model's "
            "head. Use --format onnx or --format torch, which need no model code, or --format safetensors."
        )
    settings = classifier.config
    settings.id2label = dict(enumerate(classes or [f"output_{index}" for index in range(outputs)]))
    settings.label2id = {name: index for index, name in settings.id2label.items()}
    settings.problem_type = _PROBLEM_TYPES.get(config.task)
    _, height, width = config.eval_input_shape
    if settings.model_type in _WITH_FIXED_POSITIONS and height == width:
        _fix_positions(classifier, height)
    with quiet_transformers():
        classifier.save_pretrained(folder)
    (folder / image_processor.FILE).write_text(json.dumps(image_processor.processor_config(config), indent=2) + "\n")


def _fix_positions(classifier: Any, side: int) -> None:
    """Store a ViT's position embedding at the run's size, since a `pipeline` would not resample it."""
    embeddings = classifier.base_model.embeddings
    _, old_tokens, width = embeddings.position_embeddings.shape
    patch = classifier.config.patch_size
    tokens = old_tokens - embeddings.patch_embeddings.num_patches + (side // patch) ** 2
    resampled = embeddings.interpolate_pos_encoding(torch.zeros(1, tokens, width), side, side)
    embeddings.position_embeddings = nn.Parameter(resampled.contiguous())
    classifier.config.image_size = side


def load(folder: Path) -> Callable[[Tensor], Tensor]:
    """The model as transformers reads it from `folder`."""
    transformers = require("transformers", "--format hub")
    with quiet_transformers():
        classifier = transformers.AutoModelForImageClassification.from_pretrained(folder, trust_remote_code=False)
    return partial(classifier, **size_keywords(classifier))


def snippet(model: TransformersModel) -> Snippet:
    """How the card loads the folder."""
    keywords = "".join(f", {name}={value}" for name, value in size_keywords(model.transformers_model).items())
    return Snippet(
        imports="from transformers import AutoImageProcessor, AutoModelForImageClassification",
        loading="""\
name = "."  # this folder, or "OWNER/NAME" on the hub
model = AutoModelForImageClassification.from_pretrained(name).eval()
classes = model.config.id2label
batch = AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt").pixel_values""",
        logits=f"model({{batch}}{keywords}).logits",
    )
