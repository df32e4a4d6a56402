"""`dtrain.subsets`: small, disjoint sets for evaluating and for calibrating a quantised model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from dtrain.commands.loader import Loader, Opened, open_for_loading
from dtrain.data.sampling import selection
from dtrain.data.sources.base import WHOLE
from dtrain.data.sources.view import View
from dtrain.errors import UserError


def subsets(
    data: Any,
    evaluation: int,
    calibration: int = 0,
    *,
    select: Literal["random", "first", "balanced"] = "random",
    split: str | None = None,
    stacked: bool = False,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    transform: Callable[[Any], Any] | None = None,
    **settings: Any,
) -> tuple[Any, Any]:
    """(evaluation, calibration): two loaders, or with `stacked` two pairs of (images, labels).

    Both get the evaluation transform, and every rank gets both whole. The calibration part is None if
    its size is 0. Keywords are the flags' names; `recipe="RUN/config.toml"` takes a run's preprocessing.
    """
    if select not in ("random", "first", "balanced"):
        raise UserError(f"select must be random, first or balanced, not {select!r}.")
    config, splits, world = open_for_loading(data, settings, 0, 1, device)
    source = splits.pick(split, "val", "test")
    if evaluation < 1 or calibration < 0 or evaluation + calibration > len(source):
        raise UserError(f"Cannot take {evaluation} + {calibration} samples from the {len(source)} of {source.name}.")
    chosen = selection.candidates(source, evaluation + calibration, config.seed, select)

    def load(indices: np.ndarray) -> Any:
        part = replace(splits, sources={WHOLE: View(source, np.sort(indices))})
        loader = Loader(Opened(config, part, world), train=False, dtype=dtype, transform=transform)
        return tuple(map(torch.cat, zip(*loader, strict=True))) if stacked else loader

    return load(chosen[:evaluation]), load(chosen[evaluation:]) if calibration else None
