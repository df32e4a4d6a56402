"""`dtrain export` and `dtrain.export`: a run's weights, class names and preprocessing, for use without dtrain.

An export is first read back, and is written only if it then gives the model's outputs.
"""

import warnings
from pathlib import Path

import torch
from torch import nn

from dtrain.commands.export import hub_folder, single_file
from dtrain.commands.python_arguments import Location, path_of, take_arguments
from dtrain.commands.result import Result
from dtrain.errors import UserError
from dtrain.runs import trained
from dtrain.runs.inference_setup import default_out
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import preserve_global_rng

_SUFFIXES = {"safetensors": ".safetensors", "torch": ".pt2", "onnx": ".onnx"}
_FORMATS = (*_SUFFIXES, "hub")


def export(
    run: Location | Result,
    out: Location | None = None,
    *,
    format: str | None = None,
    ema: bool = True,
    model: nn.Module | str | None = None,
    eval_flip: bool | None = None,
) -> Path:
    """Write a run's model with its class names and preprocessing, as `dtrain export` does. One rank is enough.

    Args:
        run: The `Result` of `train`; or a run's folder, for its best weights or else its last; or one checkpoint.
        out: The file or folder. The default is in the run's `export` folder.
        format: "safetensors", "torch" (a `torch.export` program), "onnx", or "hub" (a folder for timm or
            transformers). By default the suffix of `out` tells.
        ema: Whether to take the moving average of the weights, if the run kept one.
        model: A module of the run's architecture, if the run's was passed in and `run` is no `Result`.
        eval_flip: Whether the model averages over each image and its mirror image. The default is as in the run.

    Returns:
        The path that was written.

    Example:
        dtrain.export(result, "pets.onnx")
    """
    _, flags, objects = take_arguments(run, {"model": model}, {} if eval_flip is None else {"eval_flip": eval_flip})
    format = format or _format_of(out)
    if format not in _FORMATS:
        raise UserError(f"--format takes {', '.join(_FORMATS)}, not {format!r}.")
    path = _destination(path_of(run), out, format)
    config, weights, num_outputs = trained.open_run(path_of(run), ema, **flags)
    targets = [path / name for name in hub_folder.FILES] if format == "hub" else [path]
    refuse_to_replace(targets, vars(config), weights.settings, run=weights.name)

    with preserve_global_rng():  # building a model draws its first weights
        rebuilt = trained.rebuild(config, weights, num_outputs, given=objects.by_setting.get("model")).cpu()
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            if format == "hub":
                gap = hub_folder.write(path, rebuilt, config, weights, ema)
            else:
                gap = single_file.write(path, format, rebuilt, config, weights)
    log.info(f"Wrote {path}. Its outputs match the model's to within {gap:.1g}.")
    return path


def _format_of(out: Location | None) -> str:
    if not out:
        return "safetensors"
    for format, suffix in _SUFFIXES.items():
        if Path(out).suffix.lower() == suffix:
            return format
    suffixes = ", ".join(_SUFFIXES.values())
    raise UserError(f"--out {out}: cannot tell the format. Give --format, or end the name in {suffixes}.")


def _destination(run: str, out: Location | None, format: str) -> Path:
    if out:
        return Path(out).expanduser()
    path = default_out(run, "export", "hub" if format == "hub" else f"model{_SUFFIXES[format]}")
    if path is None:
        raise UserError(f"{run} lies in no run's folder. Give --out.")
    return path
