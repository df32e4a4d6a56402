"""Checking that enough is known of weights that no dtrain run describes: their classes, and their input."""

import re
from collections.abc import Sequence

from dtrain.config import Config, DataConfig, ResolvedConfig
from dtrain.config.values import flag, height_width
from dtrain.errors import UserError, abbreviate
from dtrain.models.hub.names import is_repository
from dtrain.models.weights import Weights
from dtrain.runtime.logs import log


def check_head(weights: Weights, classes: Sequence[str] | None, config: DataConfig) -> None:
    """Refuse to score a head that comes without class names, unless the data's `classes` can be taken for its own.

    The labels are numbered by `classes`, which is None if they are bare numbers.
    """
    if weights.settings or weights.classes or not classes:
        return
    # ImageNet's published heads have their WordNet ids sorted, whatever a list of the user's says.
    list_decides = bool(config.classes) and not (weights.state is None and _are_wordnet_ids(classes))
    is_known_order = list_decides or has_one_order(classes)
    outputs = weights.outputs or len(classes)  # if it is unknown, loading the head checks it
    if len(classes) == outputs and is_known_order:
        return
    own = f"{weights.outputs} classes" if weights.outputs else "classes"
    raise UserError(
        f"The head of {weights.name} has its own {own}, in its own order, and these "
        f"{len(classes)} ({abbreviate(classes, 3)}) are not known to be those. Give --classes FILE with the head's "
        "classes in order, a name a line; or fine-tune with `dtrain train --pretrained`."
    )


def has_one_order(names: Sequence[str]) -> bool:
    """Whether any head for these classes has them in this order: they count from 0, or are sorted WordNet ids."""
    if _are_wordnet_ids(names):
        return list(names) == sorted(names)
    return all(name == str(number).zfill(len(name)) for number, name in enumerate(names))


def _are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name) for name in names)


def check_input_is_known(weights: Weights, config: Config) -> None:
    """Refuse to guess the input of a repository that has no image processor."""
    is_given = config.image_size and ((config.mean and config.std) or not config.normalize)
    if is_repository(config.model or "") and not weights.preprocessing and not is_given:
        raise UserError(
            f"--model {config.model} has no preprocessor_config.json, so it does not say what input it expects. Add "
            "that file from the model that it was made from, or give --image-size, --mean and --std."
        )


def note_published_test_settings(weights: Weights, config: ResolvedConfig) -> None:
    """Say so if the weights' published accuracy was measured at another size or crop, and give the flags for it."""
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
