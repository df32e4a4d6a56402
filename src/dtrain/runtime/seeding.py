"""Random numbers as pure functions of a position.

An ordinary generator has a state, so what it draws depends on all that it drew before: on the number of ranks and
workers, and on where a run was interrupted. Here a number depends only on a *stream* (what it is for) and a
*position* (which sample). Any rank can compute any sample's draws, in any order, with no state to save:

    stream = key("crop", seed, epoch)
    draws = uniforms(stream, positions=[512, 513], count=4)  # four numbers for each of two samples

The results are part of the stored format: changing one would change the sample order and augmentation of every
stored run. That is why they are built on SplitMix64 in integer arithmetic, and on no library's generator.
"""

import functools
import hashlib
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike

from dtrain.runtime.selected_rows import SelectedRows, in_pieces

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 8


def digest(*parts: object) -> str:
    """The SHA-256 of `parts`, in hex. A part is bytes, a numpy array, or a value that is hashed as its `str`."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | SelectedRows) and part.ndim > 1:  # it may be too large to copy
            hasher.update((math.prod(part.shape) * part.dtype.itemsize).to_bytes(8, "little"))
            for piece in in_pieces(part):
                hasher.update(piece.tobytes())
            continue
        if isinstance(part, np.ndarray):
            data = part.tobytes()
        elif isinstance(part, bytes):
            data = part
        else:
            data = str(part).encode(errors="surrogateescape")
        hasher.update(len(data).to_bytes(8, "little"))  # so that ("ab", "c") differs from ("a", "bc")
        hasher.update(data)
    return hasher.hexdigest()


@functools.lru_cache(maxsize=256)
def key(*parts: int | str) -> int:
    """A 64-bit number that names a stream, as in `key("crop", seed, epoch)`.

    The parts are hashed, not added. With the usual `seed + epoch`, seed 1 would replay seed 0 an epoch ahead.
    """
    return int(digest(*parts)[:16], 16)


def hashed(keys: ArrayLike, counters: ArrayLike) -> np.ndarray:
    """Number `counters` of the SplitMix64 stream `keys`.

    Returns:
        uint64, with the shape of `keys` and `counters` broadcast against each other, and at least one dimension.
    """
    x = np.atleast_1d(counters).astype(np.uint64) * _SPLITMIX_INCREMENT + np.asarray(keys, np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniforms(stream: int, positions: ArrayLike, count: int) -> np.ndarray:
    """`count` uniform numbers in [0, 1) for each position, as float64 [len(positions), count]."""
    stream_of_position = hashed(stream, positions)
    bits = hashed(stream_of_position[:, None], np.arange(count))
    return (bits >> np.uint64(11)) * 2.0**-53  # a float64 holds 53 of the 64 bits


def permute(positions: ArrayLike, sizes: ArrayLike, keys: ArrayLike) -> np.ndarray:
    """Where `positions` go in a random permutation of `range(size)`, without building the permutation.

    `permute(np.arange(n), n, key)` is a shuffle of `range(n)`, and `permute([7], n, key)` is its entry 7, at a cost
    that does not grow with `n`.

    The range is laid out on the smallest near-square grid that holds it. Each round shifts a cell's row by a hash
    of its column, and then swaps rows with columns. That is a Feistel network: each round could be undone, so no two
    cells ever meet. The few that land in the grid's spare cells go through it again until they are in the range.

    Args:
        positions: Integers, each below its size.
        sizes: The length of the range: one for all positions, or one for each.
        keys: Which permutation, from `key`: one for all positions, or one for each.

    Returns:
        int64, with the shape of the arguments broadcast against each other, and at least one dimension.
    """
    arrays = [np.atleast_1d(np.asarray(argument, np.uint64)) for argument in (positions, sizes, keys)]
    position, size, stream = np.broadcast_arrays(*arrays)
    height = np.ceil(np.sqrt(size)).astype(np.uint64)
    width = (size + height - np.uint64(1)) // height  # rounded up, in integers, which are exact at any size
    row, column = np.divmod(position, width)
    for turn in range(_FEISTEL_ROUNDS):
        counter = column * np.uint64(_FEISTEL_ROUNDS) + np.uint64(turn)
        shift = hashed(stream, counter) >> np.uint64(1)  # halved, so that adding the row cannot overflow
        row, column = column, (row + shift) % height
        height, width = width, height
    result = row * width + column
    beyond = result >= size
    if beyond.any():
        result[beyond] = permute(result[beyond], size[beyond], stream[beyond])
    return result.astype(np.int64)


def seed_global_rng(seed: int) -> None:
    """Seed the CPU generators of Python, numpy and torch, which models and users' code draw from.

    Args:
        seed: 64 bits, from `key`.
    """
    random.seed(seed)
    np.random.seed(seed >> 32)  # numpy takes 32 bits
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed every GPU too


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Put the generators that `seed_global_rng` seeds back as they were, when the block ends."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
