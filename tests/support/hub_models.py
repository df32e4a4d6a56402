"""Tiny models with random weights, saved by timm and transformers as they would be published."""

import json
from pathlib import Path

import timm
import torch
import transformers

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
OLD_CLASSES = ["ant", "bee", "cow"]
_TOKENS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_TWO_TOWERS = {"vision_config": _TOKENS | {"intermediate_size": 32}}
_STAGES = {"hidden_sizes": [8, 16], "depths": [2, 2]}

# For each: its class in transformers, its config, and its image processor's class and settings.
KINDS = {
    "vit": ("ViTForImageClassification", _TOKENS | {"intermediate_size": 32}, "ViTImageProcessor", {"size": 32}),
    "dinov2": ("Dinov2Model", _TOKENS, "BitImageProcessor", {"size": {"shortest_edge": 39}, "crop_size": 32}),
    "resnet": (
        "ResNetForImageClassification",
        _STAGES | {"embedding_size": 8, "layer_type": "basic"},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.875},
    ),
    "clip": ("CLIPForImageClassification", _TWO_TOWERS, "ViTImageProcessor", {"size": 32}),
    "siglip": ("SiglipForImageClassification", _TWO_TOWERS, "ViTImageProcessor", {"size": 32}),
    "dinov3": ("DINOv3ViTModel", _TOKENS | {"intermediate_size": 32}, "ViTImageProcessor", {"size": 32}),
}


def save_transformers(kind, folder, **options):
    """Save a model of one of the `KINDS` with its image processor, and return it in evaluation mode."""
    class_name, settings, processor, preprocessing = KINDS[kind]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings, id2label=dict(enumerate(OLD_CLASSES))))
    model.save_pretrained(folder, **options)
    getattr(transformers, processor)(**preprocessing, image_mean=MEAN, image_std=STD).save_pretrained(folder)
    if kind == "vit":  # as in Google's own repositories, the file does not name the processor's class
        path = Path(folder, "preprocessor_config.json")
        stated = json.loads(path.read_text())
        del stated["image_processor_type"]
        path.write_text(json.dumps(stated))
    return model.eval()


def save_timm(folder):
    """Save a ViT of two blocks for 32x32 images, and return it in evaluation mode."""
    torch.manual_seed(0)
    overlay = {"input_size": (3, 32, 32), "mean": MEAN, "std": STD, "crop_pct": 0.8}
    model = timm.create_model("test_vit", num_classes=3, depth=2, img_size=32, pretrained_cfg_overlay=overlay)
    about = {"label_names": OLD_CLASSES}
    timm.models._hub.save_for_hf(model, folder, about, model_args={"depth": 2}, safe_serialization=True)
    return model.eval()
