"""The one typed config. Keywords override the recipe, which overrides the defaults."""

import dataclasses
import os
from typing import Any

from dtrain.config.recipes import read_recipe
from dtrain.config.sections import (
    BatchConfig,
    DataConfig,
    ImageConfig,
    ModelConfig,
    OptimConfig,
    RunConfig,
    SpeedConfig,
)
from dtrain.config.values import checked, flag
from dtrain.errors import UserError

SECTIONS = (DataConfig, BatchConfig, ImageConfig, ModelConfig, OptimConfig, RunConfig, SpeedConfig)

# Giving the first of a pair discards what the recipe says about the second.
_DISPLACES = {"epochs": "steps", "warmup_epochs": "warmup_steps", "model": "model_args"}


@dataclasses.dataclass(frozen=True, init=False)
class Config(DataConfig, BatchConfig, ImageConfig, ModelConfig, OptimConfig, RunConfig, SpeedConfig):
    """A run's settings, by the flags' names: `Config(recipe="cifar10", data="cifar10", lr=0.2)`."""

    def __init__(self, *, recipe: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        given = checked(settings, Config)
        base = checked(read_recipe(recipe), Config, str(recipe)) if recipe else {}
        for name, displaced in _DISPLACES.items():
            if name in given and not (name == "model" and given[name] == base.get(name)):
                base.pop(displaced, None)
        merged = base | given | {"model_args": base.get("model_args", {}) | given.get("model_args", {})}
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, merged.get(field.name, field.default))
        self._check()

    def _check(self) -> None:
        for name in ("mean", "std"):
            numbers = getattr(self, name) or ()
            if any(number > 1 for number in numbers):
                scaled = " ".join(f"{number / 255:.4g}" for number in numbers)
                raise UserError(f"--{name} is on the 0-1 scale. Divide by 255: --{name} {scaled}")
        for name in ("crop_scale", "crop_ratio", "resize_span"):
            low, high = getattr(self, name)
            if low > high:
                raise UserError(f"{flag(name)} takes the lower value first: {high} {low}")
        if len(self.color_jitter) not in (0, 1, 3, 4) or any(hue > 0.5 for hue in self.color_jitter[3:]):
            raise UserError("--color-jitter takes 1, 3 or 4 values; the fourth, hue, is at most 0.5.")
        if self.policy == "timm-randaugment" and self.policy_magnitude > 10:
            raise UserError("--policy-magnitude is at most 10 with --policy timm-randaugment.")
        if self.nesterov and not self.momentum:
            raise UserError("--nesterov needs a --momentum above 0.")
        if self.class_weights and self.balance_loss:
            raise UserError("Give either --class-weights or --balance-loss, not both.")
