"""Noticing randomness in a user's dataset or transform that dtrain's seeding does not reach.

dtrain seeds the global generators for each sample. Code that draws from a generator of its own, or from the clock,
escapes that: each worker repeats the others' draws, and a resumed run sees other pixels than an unbroken one. The
test is to do the same work twice under the same seed.
"""

from contextlib import suppress

import numpy as np

from dtrain.data.sources.base import Sample, Source
from dtrain.data.transforms.pipeline import Pipeline, Size
from dtrain.errors import BadImage
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import key, preserve_global_rng, seed_global_rng

_TRIALS = 8  # a coin that is tossed twice in each goes unnoticed once in 256 times


def warn_of_uncontrolled_randomness(source: Source, pipeline: Pipeline, size: Size) -> None:
    """Try the user's dataset and transform, if there are any, on the first few samples at `size`."""
    if not source.runs_user_code and pipeline.user_transform is None:
        return
    culprits = set()
    with preserve_global_rng():
        for trial, draws in enumerate(pipeline.draw(0, np.arange(_TRIALS))):
            with suppress(BadImage):
                sample = _read(source, trial)
                if source.runs_user_code and not _are_equal(sample, _read(source, trial)):
                    culprits.add(source.name)
                if pipeline.user_transform is not None and not _renders_alike(pipeline, sample, draws, size):
                    culprits.add("your transform" if pipeline.train else "your evaluation transform")
    if culprits:
        log.warning(
            f"The same seed gave two different results in {' and in '.join(sorted(culprits))}: it has randomness that "
            "dtrain does not control. Workers may repeat each other's draws, and the run can be neither reproduced nor "
            "resumed exactly. Draw from `random`, `np.random` or torch's global generator, which are seeded for each "
            "sample."
        )


def _read(source: Source, trial: int) -> Sample:
    """Read a sample under the trial's seed. Arrays are copied, because a dataset may reuse its buffer."""
    seed_global_rng(key("repeatability", trial))
    images, label = source.read(trial % len(source))
    return tuple(image if isinstance(image, bytes) else image.copy() for image in images), label


def _are_equal(first: Sample, second: Sample) -> bool:
    return _as_bytes(first) == _as_bytes(second)


def _as_bytes(sample: Sample) -> list[bytes]:
    """Compared as bytes, a NaN equals itself."""
    images, label = sample
    return [part if isinstance(part, bytes) else np.asarray(part).tobytes() for part in (*images, label)]


def _renders_alike(pipeline: Pipeline, sample: Sample, draws: tuple[list[float], ...], size: Size) -> bool:
    images, _ = sample
    first, second = np.empty((2, *size, pipeline.channels), np.uint8)
    pipeline.render(images, draws, first)
    pipeline.render(images, draws, second)
    return np.array_equal(first, second)
