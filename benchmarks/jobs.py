"""What a loader is asked to do in the benchmarks, in terms that every library's loader can be built from."""

from typing import NamedTuple

import dtrain


class Job(NamedTuple):
    """A pipeline that ends in uint8 batches. The fields down to `rotate` are dtrain's settings of those names."""

    image_size: int = 224
    interpolation: str = "bilinear"
    augment: str = "resized-crop"
    policy: str = "none"
    policy_magnitude: float = 9
    color_jitter: float = 0
    rotate: float = 0
    train: bool = True  # False resizes the short side to `resized_side`, and takes the centre
    batch_size: int = 25
    workers: int = 2

    @property
    def resized_side(self):
        return int(self.image_size / 0.875)


def of_recipe(name):
    """The part of a recipe that runs in a loader's workers. Erasing and mixing run on the device."""
    config = dtrain.Config(recipe=name)
    return Job(
        image_size=config.image_size,
        interpolation=config.interpolation or "bilinear",
        policy=config.policy,
        policy_magnitude=config.policy_magnitude,
    )
