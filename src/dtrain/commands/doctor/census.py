"""The data half of `dtrain doctor`: reading every image once, and reporting what was found.

The report gives each split's image sizes, mean and standard deviation, the labels, the unreadable files, the
constant images, and the *leaks*: validation or test images that are also in the training split, which a run leaves out
of training. With `--group-field`, a group that two splits share is a leak too.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dtrain.config import Config
from dtrain.data.facts import FACTS, digests_in, facts_of, survey
from dtrain.data.image_defaults import decide_pixel_range
from dtrain.data.sampling.sampler import split_evenly
from dtrain.data.sources.base import Source
from dtrain.data.splits import pick
from dtrain.data.transforms.decode import Stored, decode
from dtrain.data.transforms.jpeg_damage import find_loss
from dtrain.distributed.world import World
from dtrain.errors import BadImage, abbreviate
from dtrain.runs.dataset import lacking_classes, open_dataset, shared_groups
from dtrain.runs.split import with_copies_together
from dtrain.runs.split_record import read_digests
from dtrain.runs.trained import find_weights
from dtrain.runtime.logs import log, track

_SAMPLES_PER_CHUNK = 256  # what a thread reads at a time, and one tick of the progress bar
_MOST_LISTED = 100  # of the classes, and of the groups
_LEVELS = np.arange(256) / 255  # the value of each byte, on the scale of --mean and --std


class _Row(NamedTuple):
    """What is noted of one readable sample."""

    position: int  # its index in its split
    label: float | np.ndarray
    height: int
    width: int
    digest: int
    is_constant: bool  # whether all its pixels are the same


@dataclass
class _Tally:
    """What was found in some samples."""

    rows: list[_Row] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)  # a message for each sample that could not be read
    moments: Any = 0  # [2, channels]: the sum of `_moments` over the rows


def take_census(config: Config, world: World) -> int:
    """Every rank must call this. The ranks share the reading of the data, and the report is logged.

    Returns:
        The number of faults, which are unreadable images, constant images, leaks, and what has two readings.
    """
    dataset = with_copies_together(open_dataset(config, world, may_be_stored=True), config, world)
    sources = dataset.splits

    weights = find_weights(config) if isinstance(config.pretrained, str) else None
    train, of_weights = pick(sources, "train"), weights.preprocessing if weights else {}
    pixel_range = decide_pixel_range(config, train, of_weights, survey(train, world), is_new_run=True)
    config = replace(config, pixel_range=pixel_range)

    tallies = {}
    for split, source in sources.items():
        tallies[split] = _tally_split(split, source, config, world)
        _describe_split(split, len(source), tallies[split])

    labels = {split: np.array([row.label for row in tally.rows]) for split, tally in tallies.items() if tally.rows}
    for line in dataset.task.describe_labels(labels):
        log.info(line)
    for split, names in lacking_classes(labels, dataset.task).items():
        log.info(f"Classes that the {split} set lacks: {abbreviate(names, _MOST_LISTED)}")

    faults = {
        "Unreadable images": [message for tally in tallies.values() for message in tally.unreadable],
        "Constant images, whose pixels are all the same": [
            sources[split].describe(row.position) for split in sources for row in tallies[split].rows if row.is_constant
        ],
        "Validation or test files identical to a training file": _leaks(sources, tallies),
        "Pairs of splits that share groups": [
            f"{first} and {second}: {abbreviate(names, _MOST_LISTED)}"
            for (first, second), names in shared_groups(sources).items()
        ],
        "Reasons for which a new run is refused": list(dataset.doubts),
    }
    for title, lines in faults.items():
        log.info("\n  ".join([f"{title}: {len(lines)}", *lines]))
    return sum(map(len, faults.values()))


def _tally_split(split: str, source: Source, config: Config, world: World) -> _Tally:
    """Every rank must call this. Each reads its part of the split, and all get the tally of the whole."""
    own = split_evenly(len(source), world.size)[world.rank]
    chunks = [own[start : start + _SAMPLES_PER_CHUNK] for start in range(0, len(own), _SAMPLES_PER_CHUNK)]
    threads = 1 if source.runs_user_code else world.cores  # a user's dataset may not be thread-safe
    with ThreadPoolExecutor(threads) as pool:
        results = pool.map(partial(_tally_samples, source, config, read_digests(source, world)), chunks)
        own_tallies = list(track(results, len(chunks), f"Reading {split}"))

    whole = _Tally()
    for tallies_of_rank in world.all_gather(own_tallies):
        for tally in tallies_of_rank:
            whole.rows += tally.rows
            whole.unreadable += tally.unreadable
            whole.moments += tally.moments
    return whole


def _tally_samples(source: Source, config: Config, digests: np.ndarray | None, indices: range) -> _Tally:
    tally = _Tally()
    for index in indices:
        try:
            # A sample may be several images, which are stacked to make up its channels.
            images, label = source.read(index)
            channels_per_image = config.channels // len(images) if config.channels else None
            decoded = [_decode_if_whole(image, channels_per_image, config) for image in images]
        except BadImage as error:
            tally.unreadable.append(f"{source.describe(index)}: {error}")
            continue
        height, width = decoded[0].shape[:2]
        digest = _digest(images) if digests is None else int(digests[index])
        tally.rows.append(_Row(index, label, height, width, digest, all(map(_is_constant, decoded))))
        tally.moments += _moments(decoded)
    return tally


def _decode_if_whole(image: Stored, channels: int | None, config: Config) -> np.ndarray:
    """Decode an image, and look at all of a JPEG for a loss, which training may not reach."""
    pixels = decode(image, channels, config.pixel_range)
    loss = find_loss(image) if isinstance(image, bytes) else None
    if loss:
        raise BadImage(f"some of its picture is missing ({loss})")
    return pixels


def _is_constant(pixels: np.ndarray) -> bool:
    """Whether uint8 [H, W, C] has several pixels, all alike. Comparing the first row settles most images."""
    if pixels.shape[:2] == (1, 1):
        return False
    return bool((pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all())


def _digest(images: tuple[Stored, ...]) -> int:
    """What a table would hold for this sample."""
    return int(digests_in(np.array([[facts_of(image) for image in images]], FACTS))[0])


def _moments(images: list[np.ndarray]) -> np.ndarray:
    """Each channel's mean and mean square, as [2, channels], from one sample's uint8 [height, width, channels] images.

    They are worked out from histograms, which spares converting every pixel to a float.
    """
    histograms = []
    for pixels in images:
        for channel in pixels.transpose(2, 0, 1):
            histograms.append(np.bincount(channel.ravel(), minlength=256) / channel.size)
    frequencies = np.array(histograms)
    return np.array([frequencies @ _LEVELS, frequencies @ _LEVELS**2])


def _describe_split(split: str, count: int, tally: _Tally) -> None:
    """Log the split's length, its images' sizes, and the `--mean` and `--std` that would normalise it."""
    log.info(f"{split}: {count:,} samples")
    if not tally.rows:
        return

    by_area = sorted(tally.rows, key=lambda row: row.height * row.width)
    examples = {"smallest": by_area[0], "median": by_area[len(by_area) // 2], "largest": by_area[-1]}
    sizes = ", ".join(f"{name} {row.height}x{row.width}" for name, row in examples.items())
    log.info(f"  sizes (HxW): {sizes}")

    mean, mean_square = tally.moments / len(tally.rows)
    variance = np.maximum(0, mean_square - mean**2)  # rounding can take a constant channel's below 0
    mean_text = " ".join(f"{value:.4f}" for value in mean)
    std_text = " ".join(f"{value:.4f}" for value in np.sqrt(variance))
    log.info(f"  measured: --mean {mean_text} --std {std_text}")


def _leaks(sources: Mapping[str, Source], tallies: Mapping[str, _Tally]) -> list[str]:
    """A line for each held-out sample that is a copy of a training sample."""
    in_training = {row.digest: row.position for row in tallies.get("train", _Tally()).rows}
    return [
        f"{sources[split].describe(row.position)} = {sources['train'].describe(in_training[row.digest])}"
        for split, tally in tallies.items()
        for row in tally.rows
        if split != "train" and row.digest in in_training
    ]
