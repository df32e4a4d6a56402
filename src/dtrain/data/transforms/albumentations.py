"""Albumentations' transforms, which are called in their own way and draw from generators of their own.

Seeding the global generators does not reach those. Left alone, each worker would inherit a copy and repeat the
others' draws. dtrain never imports the library: it knows these objects by their classes' modules.
"""

import functools
import inspect
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dtrain.runtime.seeding import key

_DEEPEST = 8  # how many attributes deep a transform is looked for
_LONGEST = 256  # a longer collection holds samples, and is not searched


def is_transform(thing: Any) -> bool:
    """Whether `thing` is one of the library's transforms, or a composition of them."""
    kinds = type(thing).__mro__
    return callable(thing) and any(str(kind.__module__).startswith("albumentations.") for kind in kinds)


def transforms_within(holder: Any) -> list[Any]:
    """Return the outermost Albumentations transforms in a dataset or a transform, in a fixed order.

    It follows attributes, short collections, and what a function captures or names as a global. So it finds
    `subset.dataset.transform`, and the `augment` of `lambda image: augment(image=np.array(image))["image"]`.
    """
    found = []
    seen = {}  # by id. It keeps the objects alive, so that no id is used twice.
    level = [holder]
    for _ in range(_DEEPEST):
        next_level: list[Any] = []
        for thing in level:
            if id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if not is_transform(thing):
                next_level.extend(_held_by(thing))
            elif hasattr(thing, "set_random_state"):  # older versions draw from the global generators
                found.append(thing)
        level = next_level
    return found


def _held_by(thing: Any) -> Iterable[Any]:
    if type(thing) in (list, tuple, dict):
        if len(thing) > _LONGEST:
            return ()
        return thing.values() if isinstance(thing, Mapping) else thing
    if isinstance(thing, functools.partial):
        return (thing.func, *thing.args, *thing.keywords.values())
    if inspect.ismethod(thing):
        return (thing.__self__, thing.__func__)
    if inspect.isfunction(thing):
        return _used_by(thing)
    if inspect.ismodule(thing) or inspect.isclass(thing) or not hasattr(thing, "__dict__"):
        return ()
    entry_points = [getattr(type(thing), name, None) for name in ("__getitem__", "__call__")]
    return (*vars(thing).values(), *filter(inspect.isfunction, entry_points))


def _used_by(function: Any) -> list[Any]:
    """A function's default arguments, and the variables from outside it that it uses."""
    try:
        outside = inspect.getclosurevars(function)
    except ValueError:  # it captures a variable that has no value yet
        return []
    return [*(function.__defaults__ or ()), *outside.nonlocals.values(), *outside.globals.values()]


def seed_like_global_rng(transforms: Sequence[Any]) -> None:
    """Give each of `transforms` new generators, from the seed that `seed_global_rng` was last called with."""
    for number, transform in enumerate(transforms):
        seed = key("albumentations", torch.default_generator.initial_seed(), number)
        # `set_random_seed` would give every step of a composition the same seed, so that two steps with p=0.5 would
        # always happen together. This way they share the generators, as they do in a new `Compose`.
        transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
