"""Random numbers as pure functions of a position. These functions are part of the stored format.

Everything is built on the SplitMix64 finaliser in integer arithmetic, so no library's generator,
and no generator's state, decides what a run sees.
"""

import functools
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 8


def digest(*parts: object) -> str:
    """A hex hash of bytes, arrays and plain values."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part.tobytes() if isinstance(part, np.ndarray) else part
        data = data if isinstance(data, bytes) else str(data).encode(errors="surrogateescape")
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


@functools.lru_cache(maxsize=256)
def key(*parts: int | str) -> int:
    """64 bits from (purpose, seed, epoch, ...). With `seed + epoch`, seed 1 would replay seed 0."""
    return int(digest(*parts)[:16], 16)


def hashed(keys: ArrayLike, counters: ArrayLike) -> np.ndarray:
    """The `counters`-th 64-bit numbers of the streams `keys`, broadcast against each other."""
    x = np.atleast_1d(counters).astype(np.uint64) * _GOLDEN + np.asarray(keys, np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniforms(stream: int, positions: ArrayLike, count: int) -> np.ndarray:
    """float64 [positions, count] in [0, 1)."""
    return (hashed(hashed(stream, positions)[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53


def permute(positions: ArrayLike, sizes: ArrayLike, keys: ArrayLike) -> np.ndarray:
    """Where `positions` go in a keyed permutation of range(size), without building it.

    A Feistel network shuffles the cells of the smallest near-square grid that holds the range. The
    few positions that land beyond the range go through it again, which keeps the map one-to-one.
    """
    arrays = (np.atleast_1d(np.asarray(part, np.uint64)) for part in (positions, sizes, keys))
    x, size, stream = np.broadcast_arrays(*arrays)
    height = np.ceil(np.sqrt(size)).astype(np.uint64)
    width = (size + height - np.uint64(1)) // height
    row, column = np.divmod(x, width)
    for turn in range(_FEISTEL_ROUNDS):
        noise = hashed(stream, column * np.uint64(_FEISTEL_ROUNDS) + np.uint64(turn)) >> np.uint64(1)
        row, column, height, width = column, (row + noise) % height, width, height
    x = row * width + column
    if (beyond := x >= size).any():
        x[beyond] = permute(x[beyond], size[beyond], stream[beyond])
    return x.astype(np.int64)


def seed_global_rng(seed: int) -> None:
    """Seed the generators that models and users' code draw from on the host."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Put the caller's generators back afterwards."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
