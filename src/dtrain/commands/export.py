"""`dtrain export`: one file with the weights, the class names and the preprocessing.

The file is made in memory and read back. It is written only if what was read back gives the model's outputs.
"""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from dtrain.config import ResolvedConfig
from dtrain.errors import UserError, require
from dtrain.models.outputs import logits_of
from dtrain.runs import trained
from dtrain.runs.inference_setup import default_out
from dtrain.runtime.files import output
from dtrain.runtime.logs import log

FORMAT = 1  # of the description that each file carries
_SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt2", "onnx": ".onnx"}
_DESCRIBED = ("mean", "std", "pixel_range", "crop_pct", "crop_mode", "interpolation", "model_args", "eval_flip")
_TOLERANCE = 1e-3  # of the outputs' own scale

# torch.export takes a batch of 1 to be fixed, so it traces with 2. The check uses other sizes, to show that any works.
_TRACED_BATCH_SIZE = 2
_CHECKED_BATCH_SIZES = (1, 5)


class _Exported(NamedTuple):
    data: bytes  # the file
    reopened: Callable[[Tensor], Any]  # a model that was read back from it


def export(run: str, ema: bool, format: str | None, out: str | None, **flags: Any) -> Path:
    """Write a run's model to a file, and return the file's path.

    Args:
        run: A run's folder, for its best weights or else its last; or one checkpoint.
        ema: Whether to take the moving average of the weights, if the run kept one.
        format: "safetensors", "torch" (a `torch.export` program) or "onnx". With None, the suffix of `out` tells.
        out: The file. With None, it goes into the run's `export` folder.
        **flags: Settings that override the run's, such as `eval_flip`.
    """
    format = format or _format_of(out)
    path = _destination(run, out, format)
    config, weights, num_outputs = trained.open_run(run, ema, **flags)
    model = trained.rebuild(config, weights, num_outputs)

    generator = torch.Generator().manual_seed(0)
    images = torch.randn(max(_CHECKED_BATCH_SIZES), *config.eval_input_shape, generator=generator)
    convert = {"safetensors": _to_safetensors, "torch": _to_program, "onnx": _to_onnx}[format]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        exported = convert(model, images[:_TRACED_BATCH_SIZE], _description(config, weights.classes, num_outputs))
        gap = _check_outputs(model, exported, images, format)
    with output(path) as file:
        file.write(exported.data)
    log.info(f"Wrote {path}. Its outputs match the model's to within {gap:.1g}.")
    return path


def _format_of(out: str | None) -> str:
    if not out:
        return "safetensors"
    for format, suffix in _SUFFIXES.items():
        if Path(out).suffix.lower() == suffix:
            return format
    suffixes = ", ".join(_SUFFIXES.values())
    raise UserError(f"--out {out}: cannot tell the format. Give --format, or end the name in {suffixes}.")


def _destination(run: str, out: str | None, format: str) -> Path:
    if out:
        return Path(out).expanduser()
    path = default_out(run, "export", f"model{_SUFFIXES[format]}")
    if path is None:
        raise UserError(f"{run} lies in no run's folder. Give --out FILE.")
    return path


def _description(config: ResolvedConfig, classes: Sequence[str] | None, num_outputs: int) -> str:
    """The JSON that tells a program without dtrain how to prepare an image, and what the outputs mean."""
    model_name = config.model
    if ".py:" in model_name:  # the file's folder means nothing on another machine
        model_name = Path(model_name).name
    description = {
        "format": FORMAT,
        "task": config.task,
        "classes": classes,
        "outputs": num_outputs,
        "input_shape": config.eval_input_shape,
        **{name: getattr(config, name) for name in _DESCRIBED},
        "model": model_name,
    }
    return json.dumps(description)


def _check_outputs(model: nn.Module, exported: _Exported, images: Tensor, format: str) -> float:
    """Return the largest difference between the two models' outputs. Raise `UserError` if it is more than rounding."""
    expected = logits_of(model(images))[0]
    differences = []
    for batch_size in _CHECKED_BATCH_SIZES:
        actual = logits_of(exported.reopened(images[:batch_size]))[0]
        differences.append((actual - expected[:batch_size]).abs().max())
    gap = float(torch.stack(differences).max())
    allowed = _TOLERANCE * max(1, float(expected.abs().max()))
    if not gap <= allowed:  # a NaN fails too
        raise UserError(
            f"The {format} model's outputs differ from the run's by {gap:.3g}, so it was not written. Try another "
            "--format."
        )
    return gap


def _to_safetensors(model: nn.Module, _example: Tensor, description: str) -> _Exported:
    # safetensors refuses tensors that are strided or that share memory, as tied weights do.
    tensors = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    data = safetensors.torch.save(tensors, metadata={"dtrain": description})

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
