"""Reading every image once: counts, sizes, unreadable files, leaks between splits, mean and std."""

import hashlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from dtrain.config import Config
from dtrain.data.sampling.sampler import split_evenly
from dtrain.data.sources.base import Source
from dtrain.data.splits import Splits, open_splits
from dtrain.data.transforms.decode import decode
from dtrain.distributed.world import World
from dtrain.errors import BadImage
from dtrain.runtime.logs import log, track

_CHUNK = 256
_MOST_CLASSES, _MOST_LEAKS = 200, 100


class _Tally(NamedTuple):
    rows: list[tuple[int, float, int, int, bytes]]  # index, label, height, width, hash
    unreadable: list[str]
    moments: np.ndarray  # [2, C]: sums over images of the mean and the mean square


def _count(source: Source, channels: int | None, indices: range) -> _Tally:
    rows, unreadable, moments = [], [], []
    for index in indices:
        try:
            images, label = source.read(index)
            decoded = [decode(image, channels and channels // len(images)) for image in images]
        except BadImage as error:
            unreadable.append(f"{source.describe(index)}: {error}")
            continue
        content = b"".join(image if isinstance(image, bytes) else image.tobytes() for image in images)
        rows.append(
            (index, label, len(decoded[0]), decoded[0].shape[1], hashlib.blake2b(content, digest_size=16).digest())
        )
        counts = np.array(
            [
                np.bincount(plane.ravel(), minlength=256) / plane.size
                for pixels in decoded
                for plane in pixels.transpose(2, 0, 1)
            ]
        )
        moments.append([counts @ (np.arange(256) / 255) ** power for power in (1, 2)])
    return _Tally(rows, unreadable, np.sum(moments, axis=0))


def take_census(config: Config, world: World) -> int:
    """Returns the number of faults. The ranks share the reading."""
    splits, tallies = open_splits(config, world), {}
    for split, source in splits.sources.items():
        own = split_evenly(len(source), world.size)[world.rank]
        chunks = [own[at : at + _CHUNK] for at in range(0, len(own), _CHUNK)]
        with ThreadPoolExecutor(1 if source.runs_user_code else world.cores) as pool:
            found = list(
                track(pool.map(partial(_count, source, config.channels), chunks), len(chunks), f"Reading {split}")
            )
        parts = [tally for rank in world.all_gather(found) for tally in rank]
        rows = [row for part in parts for row in part.rows]
        tallies[split] = _Tally(
            rows, [line for part in parts for line in part.unreadable], np.asarray(sum(part.moments for part in parts))
        )
        _describe(split, len(source), tallies[split])
    _list_labels(splits, tallies)
    unreadable = [line for tally in tallies.values() for line in tally.unreadable]
    log.info("\n  ".join([f"Unreadable images: {len(unreadable)}", *unreadable]))
    return len(unreadable) + _list_leaks(splits, tallies)


def _describe(split: str, count: int, tally: _Tally) -> None:
    log.info(f"{split}: {count:,} samples")
    if tally.rows:
        sizes = sorted((row[2:4] for row in tally.rows), key=lambda size: size[0] * size[1])
        log.info(
            "  sizes (HxW): smallest {}x{}, median {}x{}, largest {}x{}".format(
                *sizes[0], *sizes[len(sizes) // 2], *sizes[-1]
            )
        )
        mean, square = tally.moments / len(tally.rows)
        spread = np.sqrt(np.maximum(0, square - mean**2))
        log.info(
            f"  measured: --mean {' '.join(f'{n:.4f}' for n in mean)} --std {' '.join(f'{n:.4f}' for n in spread)}"
        )


def _list_labels(splits: Splits, tallies: dict[str, _Tally]) -> None:
    labels = {split: [row[1] for row in tally.rows] for split, tally in tallies.items() if tally.rows}
    if not (names := splits.class_names):
        for split, values in labels.items():
            log.info(f"{split} targets: {min(values):g} to {max(values):g}, mean {np.mean(values):g}")
        return
    counts = [Counter(values) for values in labels.values()]
    present = [n for n in range(len(names)) if any(count[n] for count in counts)]
    if len(present) > _MOST_CLASSES:
        present = sorted(present, key=lambda n: counts[0][n])
        log.info(f"The {_MOST_CLASSES // 2} smallest and largest of {len(present):,} classes:")
        present = present[: _MOST_CLASSES // 2] + present[-_MOST_CLASSES // 2 :]
    width = max(len(name) for name in ["class", *(names[n] for n in present)])
    log.info("class".ljust(width) + "".join(f"{split:>10}" for split in labels))
    for n in present:
        log.info(names[n].ljust(width) + "".join(f"{count[n]:>10,}" for count in counts))


def _list_leaks(splits: Splits, tallies: dict[str, _Tally]) -> int:
    if "train" not in tallies:
        return 0
    in_train = {row[4]: row[0] for row in tallies["train"].rows}
    leaks = [
        (split, row[0], in_train[row[4]])
        for split, tally in tallies.items()
        if split != "train"
        for row in tally.rows
        if row[4] in in_train
    ]
    pairs = (
        f"{splits.sources[split].describe(index)} = {splits.sources['train'].describe(twin)}"
        for split, index, twin in leaks[:_MOST_LEAKS]
    )
    log.info("\n  ".join([f"Validation or test files identical to a training file: {len(leaks)}", *pairs]))
    return len(leaks)
