"""What `dtrain eval` and `dtrain predict` work on: a run or pretrained weights, with flags on top."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtrain import models
from dtrain.config import Config, DataConfig
from dtrain.config.values import flag
from dtrain.data.image_defaults import resolve_images
from dtrain.data.sources.base import Source
from dtrain.data.sources.shards import parts_of
from dtrain.distributed.world import World
from dtrain.engine.validation import check_model
from dtrain.errors import UserError, abbreviate
from dtrain.models.modes import to_device
from dtrain.models.weights import Weights
from dtrain.runs import trained

# These describe the run's own data, and would be wrong for any other.
_OF_THE_DATA = (
    "val_data", "test_data", "val_fraction", "max_samples", "data_root", "image_field", "label_field", "split_field",
)  # fmt: skip


def open_subject(run: str | None, ema: bool, flags: dict[str, Any]) -> tuple[Config, Weights]:
    if run is not None:
        weights = trained.run_weights(trained.checkpoint_in(run, "best.pt", "last.pt"), ema)
    elif not flags.get("pretrained") or "data" not in flags:
        raise UserError("Name a run's folder, or give --model, --pretrained and --data.")
    elif not (found := trained.find_weights(Config(**flags))):
        raise UserError("--pretrained is off, so there are no weights to use. Name a run's folder.")
    else:
        weights = found
    stored = {name: value for name, value in weights.settings.items() if not ("data" in flags and name in _OF_THE_DATA)}
    for name in ("workers", "threads", "device", "cache", "cache_dir", "cache_size"):  # they suited another machine
        stored.pop(name, None)
    if not os.path.exists(stored.get("classes", "")):
        stored.pop("classes", None)
    if stored and "image_size" in flags:  # the model keeps the size that it was built for
        flags = {("eval_image_size" if name == "image_size" else name): value for name, value in flags.items()}
    for name in ("data", "val_data", "test_data"):
        if name not in flags and any(part.startswith("pipe:") for part in parts_of(stored.get(name, ""))):
            raise UserError(
                f"dtrain runs no command that is stored in a checkpoint. Give {flag(name)} {stored[name]!r}."
            )
    config = Config(**stored | flags)
    if (config.data or "").startswith(models.GIVEN):
        raise UserError("This run's data was passed in from Python. Give --data.")
    return trained.with_model_of(config, weights), weights


def ready_model(
    config: Config, weights: Weights, source: Source, outputs: int, world: World
) -> tuple[Config, nn.Module]:
    """The resolved config, and the model on the device."""
    config = resolve_images(config, source, weights.preprocessing)
    model = trained.rebuild(replace(config, drop_path=0), weights, outputs=outputs)
    to_device(model, world.device)
    with torch.no_grad():
        check_model(
            model,
            config.model,
            torch.zeros(1, *trained.input_shape(config, evaluating=True), device=world.device),
            outputs,
        )
    return config, model


def check_published_head(weights: Weights, classes: Sequence[str] | None, config: DataConfig) -> None:
    """Published weights come without class names, so whatever can be told from the list's form is checked."""
    if classes is None or weights.outputs is None:
        return
    are_ids = all(re.fullmatch(r"n\d{8}", name) for name in classes)
    in_order = list(classes) == (
        sorted(classes) if are_ids else [str(n).zfill(len(name)) for n, name in enumerate(classes)]
    )
    if len(classes) != weights.outputs or not (in_order or (config.classes and not are_ids)):
        raise UserError(
            f"The head of {weights.name} has its own {weights.outputs} classes, in its own order, and these "
            f"{len(classes)} ({abbreviate(classes, 3)}) are not known to be those. Give --classes FILE with the head's "
            "classes in order, a name a line; or fine-tune with `dtrain train --pretrained`."
        )


def default_out(run: str | None, *parts: str) -> Path | None:
    """A place inside the run's folder, if `run` is one or lies in one."""
    path = Path(run or "").expanduser()
    folder = path.absolute().parent.parent if path.is_file() else path
    return folder.joinpath(*parts) if run and (folder / "checkpoints").is_dir() else None
