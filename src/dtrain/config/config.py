"""The one typed config, before and after its open values are decided. Keywords override the recipe."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from dtrain.config.recipes import names_file, read_recipe, recipe_names, without_outdated
from dtrain.config.sections import (
    BatchConfig,
    DataConfig,
    DistillConfig,
    ImageConfig,
    ModelConfig,
    OptimConfig,
    RunConfig,
    SpeedConfig,
)
from dtrain.config.values import Size, checked, flag, height_width, names_code
from dtrain.errors import UserError

SECTIONS = (DataConfig, BatchConfig, ImageConfig, ModelConfig, OptimConfig, DistillConfig, RunConfig, SpeedConfig)


@dataclasses.dataclass(frozen=True, init=False)
class Config(DataConfig, BatchConfig, ImageConfig, ModelConfig, OptimConfig, DistillConfig, RunConfig, SpeedConfig):
    """A run's settings. Each flag is a keyword and an attribute, with underscores in place of hyphens.

    Args:
        recipe: A built-in recipe's name, or a TOML file such as a run's `config.toml`. Keywords override it.
        **settings: Values as Python objects, or as the text that the flag would take.

    Attributes:
        given: The settings that the user gave, as keywords or in a file. A run is found by these, and by `recipe`.
        recipe: The built-in recipe's name, if one was given.

    Example:
        config = dtrain.Config(recipe="cifar10", data="cifar10", lr=0.2, image_size="32x32")
    """

    __slots__ = ("given", "recipe")  # which keeps them out of `vars(config)`, for they are no settings
    _implied_recipe: ClassVar[str | None] = None
    if TYPE_CHECKING:
        given: ClassVar[dict[str, Any]]
        recipe: ClassVar[str | None]

    def __init__(self, *, recipe: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        given = checked(settings, Config)
        if recipe and names_file(recipe):
            given = _override(checked(read_recipe(recipe), Config, str(recipe)), given)
            recipe = None
        values = given
        followed = recipe or self._implied_recipe
        if followed in recipe_names():
            built_in = checked(read_recipe(followed), Config, str(followed))
            values = _override(_without_clashes(built_in, given), given)
        values = {"model_args": {}} | values
        every_setting = {field.name: values.get(field.name, field.default) for field in dataclasses.fields(self)}
        self.__setstate__((every_setting, {"given": given, "recipe": recipe or None}))
        if not self.recipe or self.recipe in recipe_names():
            self._check()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        settings, slots = state
        for name, value in (settings | slots).items():
            object.__setattr__(self, name, value)

    @property
    def follows(self) -> str | None:
        """The built-in recipe whose values it has, whether that was given or is implied."""
        return self.recipe or self._implied_recipe

    @property
    def takes_steps(self) -> bool:
        return bool(self.epochs or self.steps)

    def keywords(self) -> dict[str, Any]:
        """The keywords that make this config again."""
        return self.given | {"recipe": self.recipe}

    def overridden(self, **settings: Any) -> "Config":
        """The same command with more flags. `dataclasses.replace` would take every default for the user's choice."""
        return type(self)(**self.keywords() | settings)

    def check_recipe(self) -> None:
        """Refuse a recipe that dtrain does not have. A stored run continues without its recipe, and nothing else."""
        if self.recipe:
            read_recipe(self.recipe)

    def _check(self) -> None:
        """Refuse values that are each in range, but cannot be meant."""
        for name in ("mean", "std"):
            numbers = getattr(self, name)
            if numbers and max(numbers) > 1:
                scaled = " ".join(f"{number / 255:.4g}" for number in numbers)
                raise UserError(f"--{name} is on the 0-1 scale. Divide by 255: --{name} {scaled}")
        for name in ("crop_scale", "crop_ratio", "resize_span"):
            low, high = getattr(self, name)
            if low > high:
                raise UserError(f"{flag(name)} takes the lower value first: {high} {low}")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise UserError("--pixel-range takes the value of black and then a higher one of white, such as 0 4095.")
        if len(self.color_jitter) not in (0, 1, 3, 4) or any(hue > 0.5 for hue in self.color_jitter[3:]):
            raise UserError("--color-jitter takes 1, 3 or 4 values; the fourth, hue, is at most 0.5.")
        if self.policy == "timm-randaugment" and self.policy_magnitude > 10:
            raise UserError("--policy-magnitude is at most 10 with --policy timm-randaugment.")
        if self.nesterov and not self.momentum:
            raise UserError("--nesterov needs a --momentum above 0.")
        if self.backbone_lr_scale == "auto" and self.optimizer in ("sgd", "lamb"):
            raise UserError(
                f"--backbone-lr-scale auto suits AdamW's steps, and not those of --optimizer {self.optimizer}. Give "
                "--backbone-lr-scale a number, or give --optimizer adamw."
            )
        if self.class_weights and self.balance_loss:
            raise UserError("Give either --class-weights or --balance-loss, not both.")
        if not (self.takes_steps or self.probe):
            raise UserError("--epochs 0 would train nothing. Give at least 1, or --recipe probe to fit only a head.")
        self._check_folds()
        for field in dataclasses.fields(DistillConfig):
            if not self.teacher and getattr(self, field.name) != field.default:
                raise UserError(f"{flag(field.name)} is for distillation. Give --teacher too, or leave it out.")

    def _check_folds(self) -> None:
        if self.folds and self.fold_field:
            raise UserError("Give either --folds, for dtrain to make folds, or --fold-field, for the data's own.")
        if self.folds and (self.fold is None or self.fold >= self.folds):
            raise UserError(f"--folds {self.folds} needs a --fold from 0 to {self.folds - 1}: the one to validate on.")
        if self.fold is not None and self.val_fraction:
            raise UserError("--fold and --val-fraction each make the validation set. Give only one.")


class FineTuningConfig(Config):
    """A command that names no recipe, and gets the values of `finetune`. Its run is known by what the user gave."""

    _implied_recipe = "finetune"


def _without_clashes(recipe: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A built-in recipe, less its choice of backbone and rates where the user's flags make those unsuitable."""
    dropped = set()
    if recipe.get("pretrained") and (isinstance(given.get("pretrained"), str) or given.get("resume_from")):
        dropped |= {"model", "pretrained"}  # those weights know their model
    if names_code(given.get("model") or ""):  # that brings its own weights
        dropped.add("pretrained")
    if recipe.get("backbone_lr_scale") == "auto" and given.get("optimizer") in ("sgd", "lamb"):
        dropped.add("backbone_lr_scale")
    if given.get("lora") and recipe.get("probe"):  # adapters spoil no layer, and learn at one rate
        dropped.add("layer_decay")
    return {name: value for name, value in recipe.items() if name not in dropped}


def _override(recipe: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The recipe's settings with the given ones on top, less whatever those make obsolete."""
    kept = without_outdated(recipe, given)
    if "epochs" in given:  # `steps` would win over it
        kept.pop("steps", None)
    if "fold" in given:
        kept.pop("val_fraction", None)
    if "warmup_epochs" in given:
        kept.pop("warmup_steps", None)
    if recipe.get("teacher") and given.get("teacher", True) is None:
        for field in dataclasses.fields(DistillConfig):
            kept.pop(field.name, None)
    if "model" in given and given["model"] != recipe.get("model"):
        kept.pop("model_args", None)
    if "model_args" in kept and "model_args" in given:
        given = given | {"model_args": kept["model_args"] | given["model_args"]}
    return kept | given


class ResolvedImageConfig(ImageConfig):
    """The image settings, once the data and the pretrained weights have filled in what the user left out."""

    image_size: Size
    eval_image_size: Size
    augment: Literal["resized-crop", "padded-crop", "none"]
    flip: bool
    crop_pct: float
    crop_mode: Literal["center", "center-floor", "squash", "border"]
    interpolation: Literal["bilinear", "bicubic", "nearest"]
    mean: tuple[float, ...]  # a value for each input channel
    std: tuple[float, ...]
    pixel_range: tuple[float, float] | None

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """One training image's [C, H, W]."""
        return (len(self.mean), *height_width(self.image_size))

    @property
    def eval_input_shape(self) -> tuple[int, int, int]:
        return (len(self.mean), *height_width(self.eval_image_size))


class ResolvedConfig(ResolvedImageConfig, Config):
    """A config in which nothing is left to work out. It is what a run stores as `config.toml`."""

    task: str
    channels: int
    shuffle: Literal["full", "lanes", "none"]
    model: str
    lr: float
    loss: str
    best_by: str

    @classmethod
    def of(cls, config: Config, decided: Mapping[str, Any]) -> "ResolvedConfig":
        """`config` with the `decided` values. Those that the user had left open are remembered in `derived`."""
        left_open = {name for name, value in decided.items() if value is not None and _is_open(getattr(config, name))}
        derived = tuple(sorted({*config.derived, *left_open}))
        settings: dict[str, Any] = {**vars(config), **decided, "derived": derived}
        return cls(**settings)


# The settings that dtrain decides if they are None. For any other, None is the final value.
DECIDED = {*inspect.get_annotations(ResolvedImageConfig), *inspect.get_annotations(ResolvedConfig), "num_classes"}


def _is_open(value: Any) -> bool:
    return value in (None, {}, "auto")
