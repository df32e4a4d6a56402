"""`dtrain.load_model`: a trained run, ready for use in a program of your own."""

import os
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn

from dtrain.commands.python_arguments import path_of, take_arguments
from dtrain.commands.result import Result
from dtrain.config import ResolvedConfig
from dtrain.data.store.reader import read_file
from dtrain.data.transforms.decode import Stored
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.data.transforms.user_images import as_stored
from dtrain.errors import BadImage, UserError
from dtrain.runs import parents, trained
from dtrain.runs.checkpoint import State
from dtrain.runs.parts import Objects, load_part


class EvalTransform:
    """The run's evaluation transform, which gives a normalised float32 tensor, [C, H, W].

    It takes a Pillow image, a path, a file's bytes, an array or a tensor; or a list of those, to stack as channels.
    A photo is turned upright by its EXIF orientation, and the run's `--pixel-range` applies.
    """

    def __init__(self, config: ResolvedConfig, objects: Objects | None = None) -> None:
        self._config = config
        self._pipeline = Pipeline(config, 0, False, load_part("eval_transform", config, objects))

    def __call__(self, image: Any) -> torch.Tensor:
        channels, height, width = self._config.eval_input_shape
        pixels = np.empty((height, width, channels), np.uint8)
        stack = image if isinstance(image, list | tuple) else [image]
        (draws,) = self._pipeline.draw(0, np.zeros(1))
        try:
            self._pipeline.render([_stored(one, channels // len(stack)) for one in stack], draws, pixels)
        except BadImage as error:
            raise UserError(f"Cannot read the image {image!r:.200}: {error}.") from None
        mean, std = torch.tensor(self._config.mean), torch.tensor(self._config.std)
        return ((torch.from_numpy(pixels) / 255 - mean) / std).permute(2, 0, 1).contiguous()


def _stored(image: Any, channels: int) -> Stored:
    if isinstance(image, str | os.PathLike):
        return read_file(os.fspath(image))
    if isinstance(image, bytes):
        return image
    return as_stored(image, channels)


class Trained(NamedTuple):
    """What `load_model` returns.

    Attributes:
        model: On the CPU and in evaluation mode. It keeps the run's `--eval-flip`.
        transform: Turns a Pillow image, a path, bytes, an array or a tensor into the model's input, [C, H, W].
        classes: The name of each output. It is empty in regression with one target, or with unnamed ones.
    """

    model: nn.Module
    transform: EvalTransform
    classes: list[str]


def load_model(run: str | os.PathLike[str] | Result, *, model: nn.Module | None = None, ema: bool = True) -> Trained:
    """Open a trained run. If the run names a `file.py`, this runs that file, so load only runs that you trust.

    Args:
        run: The `Result` of `train`; or a run's folder, for its best weights or else its last; or one checkpoint.
        model: A model to load the weights into. A folder needs it if the run's model was passed in from Python.
        ema: Whether to take the moving average of the weights, if the run kept one.

    Returns:
        The model, its transform and its class names.

    Example:
        model, transform, classes = dtrain.load_model("runs/pets")
        print(classes[model(transform("cat.jpg")[None]).argmax()])
    """
    objects = take_arguments(run, {}, {}).objects
    config, weights, num_outputs = trained.open_run(path_of(run), ema)
    if model is None and "model" in objects.by_setting:
        model = objects.by_setting["model"].cpu()
    model = trained.rebuild(config, weights, num_outputs, given=model)
    parents.note_handed_out(model, path_of(run), cast(State, weights.header))
    return Trained(model, EvalTransform(config, objects), list(weights.classes or ()))
