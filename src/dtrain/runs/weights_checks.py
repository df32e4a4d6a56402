"""What `dtrain eval` checks before it scores weights that no dtrain run describes."""

import re
from collections.abc import Sequence

from dtrain.config import DataConfig, ResolvedConfig
from dtrain.config.values import flag, height_width
from dtrain.errors import UserError, abbreviate
from dtrain.models.weights import Weights
from dtrain.runtime.logs import log


def check_head(weights: Weights, classes: Sequence[str] | None, config: DataConfig) -> None:
    """Refuse to score a head that comes without class names, unless the data's `classes` can be taken for its own.

    The labels are numbered by `classes`, which is None if they are bare numbers.
    """
    if weights.settings or weights.classes or not classes:
        return
    is_published = weights.state is None
    if all(re.fullmatch(r"n\d{8}", name) for name in classes):  # WordNet ids, which ImageNet's heads sort as text
        is_known_order = list(classes) == sorted(classes) or (bool(config.classes) and not is_published)
    else:
        counts_from_0 = all(name == str(number).zfill(len(name)) for number, name in enumerate(classes))
        is_known_order = counts_from_0 or bool(config.classes)

    outputs = weights.outputs or len(classes)  # if it is unknown, loading the head checks it
    if len(classes) == outputs and is_known_order:
        return
    if len(classes) == outputs and not is_published and _has_one_likely_order(weights, classes):
        log.warning(
            f"{weights.name} does not name its classes. Its outputs are taken to be {abbreviate(classes, 3)}, in "
            "that order. If it was trained with another order, give --classes FILE."
        )
        return
    own = f"{weights.outputs} classes" if weights.outputs else "classes"
    raise UserError(
        f"The head of {weights.name} has its own {own}, in its own order, and these "
        f"{len(classes)} ({abbreviate(classes, 3)}) are not known to be those. Give --classes FILE with the head's "
        "classes in order, a name a line; or fine-tune with `dtrain train --pretrained`."
    )


def _has_one_likely_order(weights: Weights, classes: Sequence[str]) -> bool:
    """Whether a file that the user trained on these very classes would have them in this order, as ImageFolder does."""
    if len(classes) == weights.published_outputs:  # it may be a copy of the published weights
        return False
    if list(classes) != sorted(classes):
        return False
    # Names such as 2 and 10, or class_2 and class_10, have one order as text and another as numbers.
    with_padded_numbers = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in classes]
    return with_padded_numbers == sorted(with_padded_numbers)


def note_published_test_settings(weights: Weights, config: ResolvedConfig) -> None:
    """Say so if the weights' published accuracy was measured at another size or crop, and give the flags for it."""
    if weights.made_with.get("eval_flip") and not config.eval_flip:
        log.warning(f"The run that made {weights.name} was scored with --eval-flip. Give that flag to compare with it.")
    size = height_width(weights.test_preprocessing.get("image_size", config.eval_image_size))
    crop_pct = weights.test_preprocessing.get("crop_pct", config.crop_pct)
    own_size = height_width(config.eval_image_size)
    if (size, crop_pct) == (own_size, config.crop_pct):
        return
    sides = str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"
    log.warning(
        f"The published accuracy of {weights.name} is for {size[0]}x{size[1]} images and a crop of {crop_pct:g}, and "
        f"this evaluation uses {own_size[0]}x{own_size[1]} and {config.crop_pct:g}. "
        f"To compare with it, give {flag('image_size')} {sides} {flag('crop_pct')} {crop_pct:g}."
    )
