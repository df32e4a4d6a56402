"""Fitting the batch, the learning rate and the length to the amount of data, where the user has left them open."""

import math
from typing import Any

from dtrain.config import Config

_SMALLEST_BATCH = 16  # which batch norm can still divide among 8 ranks
_LENGTH = {"epochs", "steps", "steps_per_epoch"}

# From random weights.
_SMALL_SET = 3072  # samples; fewer would have under 12 steps of the default batch in an epoch
_STEPS_IN_EPOCH = 12
_FEWEST_STEPS = 400
_MOST_EPOCHS = 100

# From pretrained weights.
_LARGEST_TUNING_BATCH = 512
_FEWEST_TUNING_STEPS = 100
_TUNING_EPOCHS = (5, 20)  # the fewest and the most
_VALIDATIONS = (4, 10)
_RATE_OF_FITTED_HEAD = 1e-3  # at the smallest batch. Adapters take their rate from it too.
_RATE_OF_NEW_HEAD = 5e-3


def for_small_set(config: Config, samples: int, default_lr: float | None) -> dict[str, Any]:
    """The batch, rate and length of a run from scratch, where the usual ones would give it only a few steps."""
    if samples >= _SMALL_SET:
        return {}
    fitted: dict[str, Any] = {}
    batch_size = config.batch_size
    if "batch_size" not in config.given:
        fitted["batch_size"] = batch_size = _batch_near(samples / _STEPS_IN_EPOCH, samples)
        if default_lr and not config.lr_batch_size:
            fitted["lr"] = round(default_lr * batch_size / config.batch_size, 6)
    if not config.given.keys() & _LENGTH:
        epochs = math.ceil(_FEWEST_STEPS / max(1, samples // batch_size))
        fitted["epochs"] = min(max(epochs, config.epochs), _MOST_EPOCHS)
    return fitted


def for_fine_tuning(config: Config, samples: int, val_samples: int) -> dict[str, Any]:
    """What the recipes `finetune` and `probe` leave open, for so many training and validation samples."""
    fitted: dict[str, Any] = {}
    batch_size = config.batch_size
    if "batch_size" not in config.given:
        fitted["batch_size"] = batch_size = _batch_near(min(math.sqrt(samples), _LARGEST_TUNING_BATCH), samples)
    if config.lr is None:
        rate = _RATE_OF_FITTED_HEAD if config.probe or config.lora else _RATE_OF_NEW_HEAD
        fitted["lr"] = round(rate * math.sqrt((config.lr_batch_size or batch_size) / _SMALLEST_BATCH), 6)

    steps_per_epoch = config.steps_per_epoch or max(1, samples // batch_size)
    epochs = config.epochs
    if epochs and not config.given.keys() & _LENGTH:
        fitted["epochs"] = epochs = _within(_TUNING_EPOCHS, math.ceil(_FEWEST_TUNING_STEPS / steps_per_epoch))
    steps = config.steps or epochs * steps_per_epoch
    if not steps:
        return fitted

    if not config.given.keys() & {"warmup_epochs", "warmup_steps"}:
        fitted["warmup_steps"] = steps // 10
    if val_samples and "val_every" not in config.given:
        # A sample costs a third as much in validation as in training, so this many take a quarter of the time.
        affordable = steps * batch_size // val_samples
        wanted = max(_within(_VALIDATIONS, affordable), min(affordable, steps // steps_per_epoch))
        fitted["val_every"] = math.ceil(steps / wanted)
    return fitted


def _batch_near(size: float, samples: int) -> int:
    power_of_two: int = 2 ** int(math.log2(max(size, _SMALLEST_BATCH)))
    return min(power_of_two, samples)


def _within(bounds: tuple[int, int], value: int) -> int:
    lowest, highest = bounds
    return min(max(value, lowest), highest)
