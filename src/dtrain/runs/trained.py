"""Opening what a run left, a weights file or published weights, as a model ready for use."""

import dataclasses
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import nn

from dtrain import models
from dtrain.config import Config, ModelConfig
from dtrain.config.values import height_width
from dtrain.data.sources.image_files import read_file
from dtrain.data.transforms.decode import as_pixels
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.errors import BadImage, UserError
from dtrain.models.weights import Weights, published
from dtrain.runs import checkpoint
from dtrain.runtime import user_code
from dtrain.runtime.seeding import digest

PREPROCESSING = ("image_size", "eval_image_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")


def checkpoint_in(run: str | os.PathLike[str], *preferred: str) -> Path:
    """`run` itself if it is a file, or else the first of `preferred` in its folder."""
    path = Path(run).expanduser()
    for candidate in (path, *(path / "checkpoints" / name for name in preferred)):
        if candidate.is_file():
            return candidate
    raise UserError(f"{run} is neither a checkpoint nor a run's folder with one in checkpoints/. Check the path.")


def run_weights(path: Path, ema: bool = True) -> Weights:
    state = checkpoint.read(path)
    settings, classes = state["config"], state["classes"]
    tensors = (ema and state["ema"]) or state["model"]
    preprocessing = {name: settings[name] for name in PREPROCESSING}
    return Weights(str(path), preprocessing, len(classes) or 1, classes, tensors, settings, digest(path.read_bytes()))


def find_weights(config: ModelConfig) -> Weights | None:
    """What `--pretrained` names."""
    if not config.pretrained:
        return None
    if config.pretrained is True or not os.path.exists(os.path.expanduser(config.pretrained)):
        return published(config.model or "resnet18", config.pretrained)
    path = checkpoint_in(config.pretrained, "best.pt", "last.pt")
    data = path.read_bytes()
    state: Any
    try:
        if path.suffix == ".safetensors":
            state = safetensors.torch.load(data)
        else:
            state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if {"format", "classes", "config"} <= state.keys():
            return run_weights(path)
        state = next((state[key] for key in ("state_dict", "model") if isinstance(state.get(key), Mapping)), state)
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"--pretrained {path} is damaged, or holds objects besides tensors, which dtrain will not unpickle "
            f"({type(error).__name__}). Save only the model's state_dict()."
        ) from None
    return Weights(str(path), state=tensors, digest=digest(data))


def with_model_of(config: Config, weights: Weights | None) -> Config:
    """`config`, with the architecture that the weights imply unless it names its own."""
    if weights is None or config.model not in (None, weights.settings.get("model")):
        return config
    model_args = weights.settings.get("model_args", {}) | config.model_args
    return dataclasses.replace(config, model=weights.settings.get("model", "resnet18"), model_args=model_args)


def input_shape(config: Config, evaluating: bool = False) -> tuple[int, int, int]:
    return (len(config.mean or ()), *height_width(config.eval_image_size if evaluating else config.image_size))


class EvalTransform:
    """A Pillow image, a path, bytes, an array or a tensor (or a list, to stack) -> float32 [C, H, W]."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._pipeline = Pipeline(config, 0, False, user_code.load_callable(config.eval_transform, "--eval-transform"))

    def __call__(self, image: Any) -> torch.Tensor:
        channels, height, width = input_shape(self._config, evaluating=True)
        pixels = np.empty((height, width, channels), np.uint8)
        given = image if isinstance(image, list | tuple) else [image]
        try:
            images = [
                read_file(str(i)) if isinstance(i, str | Path) else i if isinstance(i, bytes) else as_pixels(i)
                for i in given
            ]
            self._pipeline.render(images, self._pipeline.draw(0, np.zeros(1))[0], pixels)
        except BadImage as error:
            raise UserError(f"Cannot read the image {image!r:.200}: {error}.") from None
        mean, std = torch.tensor(self._config.mean), torch.tensor(self._config.std)
        return ((torch.from_numpy(pixels) / 255 - mean) / std).permute(2, 0, 1).contiguous()


class Trained(NamedTuple):
    model: nn.Module
    transform: EvalTransform
    classes: list[str]


def load_model(run: str | os.PathLike[str], *, model: nn.Module | None = None, ema: bool = True) -> Trained:
    """A run's best weights (or its last, or one checkpoint's), on the CPU and in evaluation mode.

    They are the moving average if the run kept one, unless `ema` is False. `model` is needed for a
    run that was given its model from Python.
    """
    weights = run_weights(checkpoint_in(run, "best.pt", "last.pt"), ema)
    config = Config(**weights.settings)
    return Trained(rebuild(config, weights, model), EvalTransform(config), list(weights.classes or ()))


def rebuild(config: Config, weights: Weights, given: nn.Module | None = None, outputs: int | None = None) -> nn.Module:
    if given is None:
        models.check_name(config.model or "")
    return models.build_model(config, outputs or weights.outputs or 1, input_shape(config), weights, given=given).eval()
