"""What reading an image once tells: a digest of its bytes, its size, and the range of its values."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dtrain.data.sources.base import Source
from dtrain.data.transforms.decode import Stored, shape_and_deep_values
from dtrain.distributed.world import World
from dtrain.errors import BadImage
from dtrain.runtime.seeding import hashed

# One image's facts. They are all 0 if it cannot be read. The digests are part of the stored format.
FACTS = np.dtype(
    [
        ("digest", "<u8"),
        ("height", "<i4"),  # these three are the axes of a `.npy` file in its own order
        ("width", "<i4"),
        ("channels", "<i4"),
        ("depth", "u1"),  # one of the three below
        ("low", "<f4"),  # the lowest and highest finite values of an image deeper than 8 bits
        ("high", "<f4"),
    ]
)
BYTES, INTEGERS, FLOATS = range(3)
UNREADABLE = 0  # in place of a digest
_NO_FACTS = (UNREADABLE, 0, 0, 0, BYTES, 0, 0)


def facts_of(image: Stored) -> tuple[Any, ...]:
    """One row of `FACTS`. Only a deep image is decoded."""
    try:
        shape, values = shape_and_deep_values(image)
    except BadImage:
        return _NO_FACTS
    digest = xxhash.xxh3_64_intdigest(image if isinstance(image, bytes) else image.tobytes())
    if values is None:
        return digest, *shape, BYTES, 0, 0
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return digest, *shape, FLOATS if values.dtype.kind == "f" else INTEGERS, low, high


def read_facts(source: Source, rows: Sequence[int], images_per_sample: int) -> np.ndarray:
    """Read these samples, and return their `FACTS` [rows, images_per_sample]."""
    facts = np.zeros((len(rows), images_per_sample), FACTS)
    for number, row in enumerate(rows):
        with suppress(BadImage):
            images, _ = source.read(row)
            facts[number] = [facts_of(image) for image in images]
    return facts


def digests_in(facts: np.ndarray) -> np.ndarray:
    """uint64 [samples]: one digest for all the images of each sample, or `UNREADABLE`."""
    first, *others = facts["digest"].T
    digests = first.copy()
    for of_next_image in others:
        digests = hashed(of_next_image, digests)
    digests[(facts["digest"] == UNREADABLE).any(axis=1)] = UNREADABLE
    return digests


class Digests(NamedTuple):
    """What each sample of a source is known by.

    Attributes:
        values: uint64 [samples].
        are_of_content: If False, they are `Source.stand_in_digests`, and copies of an image have different ones.
    """

    values: np.ndarray
    are_of_content: bool


def digests_of(source: Source, world: World) -> Digests:
    """Every rank must call this. It reads the samples that the table cache does not know."""
    facts = source.facts(world)
    if facts is None:
        return Digests(source.stand_in_digests(np.arange(len(source))), are_of_content=False)
    return Digests(digests_in(facts), are_of_content=True)
