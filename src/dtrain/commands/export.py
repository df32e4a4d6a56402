"""`dtrain export`: one file with the weights, the class names and the preprocessing, checked before it appears."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dtrain.errors import UserError, require
from dtrain.models.outputs import logits_of
from dtrain.runs import trained
from dtrain.runs.inference_setup import default_out
from dtrain.runtime.files import output
from dtrain.runtime.logs import log

FORMAT = 1
_SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt2", "onnx": ".onnx"}
_DESCRIBED = ("mean", "std", "crop_pct", "crop_mode", "interpolation", "model_args", "eval_flip")
_TOLERANCE = 1e-3  # of the outputs' own scale

Exported = tuple[bytes, Callable[[Tensor], Tensor]]  # the file, and a model read back from it


def export(run: str, ema: bool, format: str | None, out: str | None, **flags: Any) -> Path:
    by_suffix = {suffix: name for name, suffix in _SUFFIXES.items()}
    format = format or by_suffix.get(Path(out).suffix.lower() if out else ".safetensors")
    if format is None:
        raise UserError(
            f"--out {out}: cannot tell the format. Give --format, or end the name in {', '.join(by_suffix)}."
        )
    path = Path(out).expanduser() if out else default_out(run, "export", f"model{_SUFFIXES[format]}")
    if path is None:
        raise UserError(f"{run} lies in no run's folder. Give --out FILE.")
    config, weights, num_outputs = trained.open_run(run, ema, **flags)
    model, shape = trained.rebuild(config, weights, num_outputs), config.eval_input_shape
    about = {"format": FORMAT, "task": config.task, "classes": weights.classes, "input_shape": shape}
    about |= {name: getattr(config, name) for name in _DESCRIBED}
    about["model"] = Path(config.model or "").name if ".py:" in (config.model or "") else config.model
    example = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        data, reopened = {"safetensors": _safetensors, "torch": _program, "onnx": _onnx}[format](
            model, example[:2], json.dumps(about)
        )
        expected = logits_of(model(example))[0]
        gap = max(float((logits_of(reopened(example[:n]))[0] - expected[:n]).abs().max()) for n in (1, 5))
    if not gap <= _TOLERANCE * max(1, float(expected.abs().max())):
        raise UserError(
            f"The {format} model's outputs differ from the run's by {gap:.3g}, so it was not written. Try another "
            "--format."
        )
    with output(path) as file:
        file.write(data)
    log.info(f"Wrote {path}. Its outputs match the model's to within {gap:.1g}.")
    return path


def _safetensors(model: nn.Module, _example: Tensor, about: str) -> Exported:
    data = safetensors.torch.save(
        {name: t.contiguous().clone() for name, t in model.state_dict().items()}, {"dtrain": about}
    )
    blank = copy.deepcopy(model)
    for tensor in blank.state_dict().values():
        tensor.zero_()
    blank.load_state_dict(safetensors.torch.load(data))
    return data, blank


def _traced(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except Exception as error:
        raise UserError(
            f"torch.export cannot trace this model ({str(error)[:300]}). Use --format safetensors."
        ) from error


def _program(model: nn.Module, example: Tensor, about: str) -> Exported:
    torch.export.save(_traced(model, example), file := io.BytesIO(), extra_files={"dtrain.json": about})
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _onnx(model: nn.Module, example: Tensor, about: str) -> Exported:
    runtime = require("onnxruntime", "--format onnx")
    require("onnxscript", "--format onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(
        _traced(model, example),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props["dtrain"] = about
    data = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return data, lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
