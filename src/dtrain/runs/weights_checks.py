"""What `dtrain eval` checks before it scores weights that no dtrain run describes."""

import re
from collections.abc import Sequence

from dtrain.config import DataConfig, ResolvedConfig
from dtrain.config.values import flag, height_width
from dtrain.errors import UserError, abbreviate
from dtrain.models.weights import Weights
from dtrain.runtime.logs import log


def check_head(weights: Weights, classes: Sequence[str] | None, config: DataConfig) -> None:
    """Published weights come without class names, so whatever can be told from the list's form is checked."""
    if weights.settings or classes is None or weights.outputs is None:
        return
    if all(re.fullmatch(r"n\d{8}", name) for name in classes):  # WordNet ids, which ImageNet's heads sort as text
        is_known_order = list(classes) == sorted(classes)
    else:
        counts_from_0 = all(name == str(number).zfill(len(name)) for number, name in enumerate(classes))
        is_known_order = counts_from_0 or bool(config.classes)
    if len(classes) != weights.outputs or not is_known_order:
        raise UserError(
            f"The head of {weights.name} has its own {weights.outputs} classes, in its own order, and these "
            f"{len(classes)} ({abbreviate(classes, 3)}) are not known to be those. Give --classes FILE with the head's "
            "classes in order, a name a line; or fine-tune with `dtrain train --pretrained`."
        )


def note_published_test_settings(weights: Weights, config: ResolvedConfig) -> None:
    """Say so if the weights' published accuracy was measured at another size or crop, and give the flags for it."""
    size = height_width(weights.test_preprocessing.get("image_size", config.eval_image_size))
    crop_pct = weights.test_preprocessing.get("crop_pct", config.crop_pct)
    own_size = height_width(config.eval_image_size)
    if (size, crop_pct) == (own_size, config.crop_pct):
        return
    sides = str(size[0]) if size[0] == size[1] else f"{size[0]} {size[1]}"
    log.warning(
        f"The published accuracy of {weights.name} is for {size[0]}x{size[1]} images and a crop of {crop_pct:g}, and "
        f"this evaluation uses {own_size[0]}x{own_size[1]} and {config.crop_pct:g}. "
        f"To compare with it, give {flag('image_size')} {sides} {flag('crop_pct')} {crop_pct:g}."
    )
