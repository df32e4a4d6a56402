"""`dtrain export`: a run's weights with its class names and preprocessing, for use without dtrain.

An export is first read back, and is written only if it then gives the model's outputs.
"""

import warnings
from pathlib import Path
from typing import Any

import torch

from dtrain.commands.export import hub_folder, single_file
from dtrain.errors import UserError
from dtrain.runs import trained
from dtrain.runs.inference_setup import default_out
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runtime.logs import log

_SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt2", "onnx": ".onnx"}


def export(run: str, ema: bool, format: str | None, out: str | None, **flags: Any) -> Path:
    """Write a run's model to a file or a folder, and return its path.

    Args:
        run: A run's folder, for its best weights or else its last; or one checkpoint.
        ema: Whether to take the moving average of the weights, if the run kept one.
        format: "safetensors", "torch" (a `torch.export` program), "onnx", or "hub" (a folder for timm or
            transformers). With None, the suffix of `out` tells.
        out: The file or folder. With None, it goes into the run's `export` folder.
        **flags: Settings that override the run's, such as `eval_flip`.
    """
    format = format or _format_of(out)
    path = _destination(run, out, format)
    config, weights, num_outputs = trained.open_run(run, ema, **flags)
    targets = [path / name for name in hub_folder.FILES] if format == "hub" else [path]
    refuse_to_replace(targets, vars(config), weights.settings, run=weights.name)
    model = trained.rebuild(config, weights, num_outputs)

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if format == "hub":
            gap = hub_folder.write(path, model, config, weights, ema)
        else:
            gap = single_file.write(path, format, model, config, weights)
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
    path = default_out(run, "export", "hub" if format == "hub" else f"model{_SUFFIXES[format]}")
    if path is None:
        raise UserError(f"{run} lies in no run's folder. Give --out.")
    return path
