"""Describing pretrained weights: where they come from, and what input they expect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torchvision
from torch import Tensor

from dtrain.errors import UserError, abbreviate, did_you_mean


@dataclass(frozen=True)
class Weights:
    """A set of pretrained weights, with what is known of how they were trained.

    Attributes:
        name: A file's path, a torchvision variant such as `IMAGENET1K_V2`, or a timm model's name.
        preprocessing: The settings that their input needs, such as `image_size`, `mean` and `std`.
        outputs: The width of their head, if it is known. It is 0 for a backbone that is published without one.
        classes: The names of those outputs. Runs and exports have them, and some files from the hub.
        state: The tensors, or None for published weights that torchvision or timm has yet to download.
        settings: The config of the dtrain run that made them, if one did.
        header: All else that this run's checkpoint says about it, such as its identity.
        digest: What tells them from other weights in a run's identity: a file's hash or a published tag.
        test_preprocessing: The `image_size` and `crop_pct` of their published accuracy, if timm has such settings.
        made_with: Any `model`, `model_args`, `task`, `eval_flip` and `eval_transform` that a file or folder states.
        is_bgr: Whether they take the colours in reverse order. Loading turns their first layer round, for RGB.
        hub_config: For a run or an export of a model from a repository, the JSON that describes its architecture.
    """

    name: str
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    outputs: int | None = None
    classes: Sequence[str] | None = None
    state: Mapping[str, Tensor] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    header: dict[str, Any] | None = None
    digest: str = ""
    test_preprocessing: Mapping[str, Any] = field(default_factory=dict)
    made_with: Mapping[str, Any] = field(default_factory=dict)
    is_bgr: bool = False
    hub_config: str | None = None

    @property
    def is_export(self) -> bool:
        """Whether they are from a safetensors file that `dtrain export` wrote. Nothing else states `eval_flip`."""
        return "eval_flip" in self.made_with


def published(model: str, variant: bool | str) -> Weights:
    """Describe the weights that torchvision or timm publishes for `model`, without downloading them.

    Args:
        model: The value of `--model`.
        variant: True for the default weights, or the name of a torchvision variant such as `imagenet1k_v1`.
    """
    if not model.startswith("timm/"):
        return _from_torchvision(model, variant)
    if variant is not True:
        raise UserError(f"--pretrained {variant}: no such file or run. timm's tags go in the name: timm/NAME.TAG.")
    return _from_timm(model.removeprefix("timm/"))


def _from_torchvision(model: str, variant: bool | str) -> Weights:
    if model not in torchvision.models.list_models(torchvision.models):
        raise UserError(
            f"--model {model} has no published weights. Give --pretrained a run's folder or a weights file."
        )
    variants = torchvision.models.get_model_weights(model).__members__
    wanted = "DEFAULT" if variant is True else str(variant).upper()
    if wanted not in variants:
        raise UserError(f"--pretrained {variant}: no such file or run, and {model} has only {abbreviate(variants)}.")

    chosen = variants[wanted]
    transform = chosen.transforms()
    preprocessing = {
        "image_size": transform.crop_size[0],
        "crop_pct": transform.crop_size[0] / transform.resize_size[0],
        "interpolation": transform.interpolation.value,
        "mean": tuple(transform.mean),
        "std": tuple(transform.std),
    }
    return Weights(chosen.name, preprocessing, outputs=len(chosen.meta["categories"]), digest=chosen.name)


def _from_timm(name: str) -> Weights:
    pretrained_cfg = timm_cfg(name)
    if pretrained_cfg is None or not pretrained_cfg.has_weights:
        raise UserError(f"timm has no weights for {name}. It has: {_timm_tags(name)}. --no-pretrained needs none.")
    return from_timm_cfg(name, pretrained_cfg.to_dict())


def from_timm_cfg(name: str, pretrained_cfg: Mapping[str, Any]) -> Weights:
    """Describe weights by timm's `pretrained_cfg`, as its registry or a hub folder's `config.json` has it."""
    preprocessing = {}
    for setting in ("crop_pct", "crop_mode", "interpolation"):
        if pretrained_cfg.get(setting):
            preprocessing[setting] = pretrained_cfg[setting]
    preprocessing["mean"] = tuple(pretrained_cfg["mean"])
    preprocessing["std"] = tuple(pretrained_cfg["std"])
    preprocessing["image_size"] = tuple(pretrained_cfg["input_size"][1:])
    if pretrained_cfg["input_size"][0] != 3:
        preprocessing["channels"] = pretrained_cfg["input_size"][0]

    test_preprocessing = {}
    if pretrained_cfg.get("test_input_size") or pretrained_cfg.get("test_crop_pct"):
        test_preprocessing = {
            "image_size": tuple((pretrained_cfg.get("test_input_size") or pretrained_cfg["input_size"])[1:]),
            "crop_pct": pretrained_cfg.get("test_crop_pct") or pretrained_cfg["crop_pct"],
        }
    return Weights(
        name,
        preprocessing,
        outputs=pretrained_cfg.get("num_classes"),
        digest=pretrained_cfg.get("tag") or "",
        test_preprocessing=test_preprocessing,
    )


def of_architecture(model: str, file_hash: str) -> Weights | None:
    """The published weights that a file for `model` is most like, or None if it is no torchvision or timm model.

    Args:
        model: The value of `--model`.
        file_hash: The file's SHA-256 in hex. torchvision's addresses end in its first digits, which tells the
            variants of a model apart. Any other file is taken to be like the default one.
    """
    if model.startswith("timm/"):
        name = model.removeprefix("timm/")
        pretrained_cfg = timm_cfg(name)
        return from_timm_cfg(name, pretrained_cfg.to_dict()) if pretrained_cfg else None
    if model not in torchvision.models.list_models(torchvision.models):
        return None
    for variant in torchvision.models.get_model_weights(model):
        first_digits = variant.url.removesuffix(".pth").rpartition("-")[2]
        if file_hash.startswith(first_digits):
            return _from_torchvision(model, variant.name)
    return _from_torchvision(model, True)


def timm_cfg(name: str) -> Any:
    """timm's `PretrainedCfg` for `--model timm/NAME`, or None if it has none. It refuses an unknown name or tag."""
    import timm  # it takes a while, and many runs need none of it

    if not timm.is_model(name):
        hint = did_you_mean(f"timm/{name}", (f"timm/{other}" for other in timm.list_models()))
        raise UserError(f"--model timm/{name}: timm has no such model.{hint}")
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError:  # timm knows the architecture, but not the tag after the dot
        raise UserError(f"timm has no weights for {name}. It has: {_timm_tags(name)}.") from None


def _timm_tags(name: str) -> str:
    import timm

    return abbreviate(timm.list_pretrained(name.partition(".")[0])) or "none for this model"
