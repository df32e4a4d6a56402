"""Which of a stored config's values stop being right when another setting is overridden.

A run at 32 pixels stores `image_size = 32`, and also `eval_image_size = 32`, which dtrain derived from it. With
`--recipe RUN/config.toml --image-size 48`, the second must be derived again, unless the user had chosen it. So
`config.toml` lists the values that dtrain chose, under `derived`.
"""

from typing import Any

_OF_THE_WEIGHTS = ("image_size", "crop_pct", "crop_mode", "interpolation", "channels", "mean", "std", "pixel_range")
_OF_THE_LABELS = ("task", "num_classes")

# A setting, and the settings whose derived values depend on it. Other data leaves the preprocessing alone, so that
# a run's config.toml can prepare new images for that run's model.
_DEPENDENTS = {
    "data": (*_OF_THE_LABELS, "shuffle", "group_field"),
    "label_field": _OF_THE_LABELS,
    "classes": _OF_THE_LABELS,
    "num_classes": ("task",),
    "image_field": ("channels",),
    "task": ("num_classes", "loss", "best_by"),
    "balance_classes": ("shuffle",),
    "model": (*_OF_THE_WEIGHTS, "pretrained"),
    "pretrained": (*_OF_THE_WEIGHTS, "model", "model_args"),
    "max_upscale": ("image_size",),
    "image_size": ("eval_image_size", "augment", "model", "model_args"),
    "augment": ("flip",),
    "channels": ("mean", "std"),
    "normalize": ("mean", "std"),
    "optimizer": ("lr",),
}


def without_outdated(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`stored`, less the derived values that depend, directly or not, on something that `overrides` changes."""
    derived = set(stored.get("derived", ())) - overrides.keys()
    changed = [name for name, value in overrides.items() if value != stored.get(name)]
    outdated: set[str] = set()
    while changed:
        cause = changed.pop()
        if cause == "model" and cause in outdated:  # dtrain's own choice of model has no say in the preprocessing
            continue
        for name in derived.intersection(_DEPENDENTS.get(cause, ())) - outdated:
            outdated.add(name)
            changed.append(name)
    kept = {name: value for name, value in stored.items() if name not in outdated}
    return kept | {"derived": tuple(sorted(derived - outdated))}
