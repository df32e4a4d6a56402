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
from dtrain.runtime.seeding import hashed, preserve_global_rng, seed_global_rng

# One image's facts. They are all 0 if its sample cannot be read. The digests are part of the stored format.
FACTS = np.dtype(
    [
        ("digest", "<u8"),
        ("height", "<i4"),  # these three are the axes of a `.npy` file in its own order
        ("width", "<i4"),
        ("channels", "<i4"),
        ("depth", "u1"),  # one of the four below
        ("low", "<f4"),  # the lowest and highest finite values of an image deeper than 8 bits
        ("high", "<f4"),
    ]
)
BYTES, UINT16, OTHER_INTEGERS, FLOATS = range(4)
UNREADABLE = 0  # in place of a digest
DATES = "dates:"  # begins a `Source.version` that is made only of the dates of files
_GLANCED_AT = 32  # samples, where not all are read


def facts_of(image: Stored) -> tuple[Any, ...]:
    """One row of `FACTS`. Only a deep image is decoded. Raises `BadImage`."""
    shape, values = shape_and_deep_values(image)
    digest = xxhash.xxh3_64_intdigest(image if isinstance(image, bytes) else image.tobytes())
    if values is None:
        return digest, *shape, BYTES, 0, 0
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return digest, *shape, _depth(values.dtype), low, high


def _depth(dtype: np.dtype) -> int:
    if dtype.kind == "f":
        return FLOATS
    return UINT16 if (dtype.kind, dtype.itemsize) == ("u", 2) else OTHER_INTEGERS


def read_facts(source: Source, rows: Sequence[int], images_per_sample: int) -> np.ndarray:
    """Read these samples, and return their `FACTS` [rows, images_per_sample]."""
    facts = np.zeros((len(rows), images_per_sample), FACTS)
    for number, row in enumerate(rows):
        with suppress(BadImage):
            images, _ = source.read(row)
            facts[number] = [facts_of(image) for image in images]
    return facts


def survey(source: Source, world: World | None) -> np.ndarray:
    """The `FACTS` [samples, images of a sample] of the readable samples by which `source` is judged.

    With `world`, every rank must call this, and they are all the samples, or the first block of data that is not read
    ahead. Without `world`, and of a user's dataset, they are a few from all over.
    """
    facts = source.facts(world) if world else None
    if facts is not None:
        facts = facts.compress(digests_in(facts) != UNREADABLE, axis=0)
        if len(facts):
            return facts

    reach = count = len(source)
    sizes = source.block_sizes
    if sizes is not None:  # another block might have to be fetched
        reach = count = int(sizes[sizes > 0][0])
    if world is None or sizes is None:
        count = min(count, _GLANCED_AT)
    found, errors = [], []
    with preserve_global_rng():
        for row in np.linspace(0, reach - 1, count).round().astype(np.int64).tolist():
            seed_global_rng(row)  # a user's dataset may draw random numbers, and the ranks must agree
            try:
                found.append([facts_of(image) for image in source.read(row)[0]])
            except BadImage as error:
                errors.append(error)
    if not found:
        raise source.unreadable(0, errors[0])
    return np.array([row for row in found if len(row) == len(found[0])], FACTS)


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
