"""The exports that are one file: safetensors, a `torch.export` program, or ONNX. Each is made in memory."""

import copy
import io
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from dtrain.commands.export.checks import check_outputs, trial_images
from dtrain.config import ResolvedConfig
from dtrain.errors import UserError, require
from dtrain.models.hub.names import without_location
from dtrain.models.weights import Weights
from dtrain.runs import ancestry
from dtrain.runtime.files import output
from dtrain.runtime.seeding import digest

FORMAT = 1  # of the description that each file carries
_DESCRIBED = ("mean", "std", "pixel_range", "crop_pct", "crop_mode", "interpolation", "model_args", "eval_flip")
_TRACED_BATCH_SIZE = 2  # torch.export takes a batch of 1 to be fixed


class _Exported(NamedTuple):
    data: bytes  # the file
    reopened: Callable[[Tensor], Any]  # a model that was read back from it


def write(path: Path, format: str, model: nn.Module, config: ResolvedConfig, weights: Weights) -> float:
    """Write the file `path` if its outputs are the model's, and return the largest difference between the two."""
    images = trial_images(config)
    convert = {"safetensors": _to_safetensors, "torch": _to_program, "onnx": _to_onnx}[format]
    exported = convert(model, images[:_TRACED_BATCH_SIZE], _description(path, config, weights))
    gap = check_outputs(model, exported.reopened, images, format)
    with output(path) as file:
        file.write(exported.data)
    if format == "safetensors":  # the one that dtrain can start from
        ancestry.keep_record(weights, [digest(exported.data)], config)
    return gap


def _description(path: Path, config: ResolvedConfig, weights: Weights) -> str:
    """The JSON that tells a program without dtrain how to prepare an image, and what the outputs mean."""
    description = {
        "format": FORMAT,
        "task": config.task,
        "classes": weights.classes,
        "outputs": weights.outputs or 1,
        "input_shape": config.eval_input_shape,
        **{name: getattr(config, name) for name in _DESCRIBED},
        "model": without_location(config.model),
        "run": ancestry.way_to_record(weights, path),
    }
    if config.eval_transform:
        description["eval_transform"] = without_location(config.eval_transform)
    if weights.hub_config:
        description["hub_config"] = weights.hub_config
    return json.dumps(description)


def separate_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's state for safetensors, which refuses tensors that are strided or share memory, as tied weights do."""
    return {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}


def _to_safetensors(model: nn.Module, _example: Tensor, description: str) -> _Exported:
    data = safetensors.torch.save(separate_tensors(model), metadata={"dtrain": description})

    reopened = copy.deepcopy(model)
    for tensor in reopened.state_dict().values():
        tensor.zero_()  # so that only what the file holds can give the right outputs
    reopened.load_state_dict(safetensors.torch.load(data))
    return _Exported(data, reopened)


def _to_program(model: nn.Module, example: Tensor, description: str) -> _Exported:
    file = io.BytesIO()
    torch.export.save(_trace(model, example), file, extra_files={"dtrain.json": description})
    data = file.getvalue()
    return _Exported(data, torch.export.load(io.BytesIO(data)).module())


def _to_onnx(model: nn.Module, example: Tensor, description: str) -> _Exported:
    onnxruntime = require("onnxruntime", "--format onnx")
    require("onnxscript", "--format onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program: Any = torch.onnx.export(
        _trace(model, example),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    program.model.metadata_props["dtrain"] = description
    data = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def reopened(images: Tensor) -> Tensor:
        outputs = session.run(None, {"images": images.numpy()})
        return torch.from_numpy(outputs[0])

    return _Exported(data, reopened)


def _trace(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    """Record the model as a graph that takes a batch of any size."""
    try:
        return torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except Exception as error:  # tracing runs the model's own code, which may raise anything
        raise UserError(
            f"torch.export cannot trace this model ({str(error)[:300]}). Use --format safetensors."
        ) from error
