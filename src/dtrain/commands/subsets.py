"""`dtrain.subsets`: small, disjoint sets for evaluating and for calibrating a quantised model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from dtrain.commands.loader import Loader, loader_world, open_for_loading
from dtrain.data.sampling import order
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
    """Two seeded subsets with no sample in common. Both get the evaluation transform, and every rank gets both whole.

    Args:
        data: Anything that `Loader` takes.
        evaluation: The size of the first subset.
        calibration: The size of the second.
        select: How the samples are chosen. "balanced" takes equally many of each class.
        split: The split to take from. The default is `val`, or else `test`.
        stacked: Whether to return each subset as one pair of tensors, `(images, labels)`, instead of a `Loader`.
        device: Where the tensors go.
        dtype: Of the images.
        transform: Your own evaluation transform.
        **settings: Flags' names. `recipe="RUN/config.toml"` takes a run's preprocessing.

    Returns:
        `(evaluation, calibration)`. The second is None if its size is 0.

    Example:
        evaluation, calibration = dtrain.subsets("imagenet", 1000, 200, select="balanced")
    """
    if select not in ("random", "first", "balanced"):
        raise UserError(f"select must be random, first or balanced, not {select!r}.")
    opened = open_for_loading(data, settings, loader_world(0, 1, device))
    source = opened.source(split, preferred=["val", "test"])
    if evaluation < 1 or calibration < 0 or evaluation + calibration > len(source):
        raise UserError(f"Cannot take {evaluation} + {calibration} samples from the {len(source)} of {source.name}.")
    chosen = order.choose(source, evaluation + calibration, opened.config.seed, select)

    def load(indices: np.ndarray) -> Any:
        part = replace(opened.dataset, splits={WHOLE: View(source, np.sort(indices))})
        loader = Loader(opened._replace(dataset=part), train=False, dtype=dtype, transform=transform)
        if not stacked:
            return loader
        images, labels = zip(*loader, strict=True)
        return torch.cat(images), torch.cat(labels)

    if not calibration:
        return load(chosen), None
    return load(chosen[:evaluation]), load(chosen[evaluation:])
