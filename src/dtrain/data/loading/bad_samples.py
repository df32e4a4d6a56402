"""The budget of unreadable images, `--max-bad-samples`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.config.values import height_width
from dtrain.data.loading.reading import SampleReader, Unreadable
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.sources.base import Source
from dtrain.data.sources.shard_set import fetcher_of
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log


class Place(NamedTuple):
    """Which sample an image is. Unlike the image's path, this stays the same when the data moves."""

    split: str
    sample: int


class BadSamples:
    """Counts the unreadable images, each once however many epochs or ranks meet it. `budget` of them may pass."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._found: dict[Place, Unreadable] = {}
        self._without_place: dict[str, str] = {}  # shaped like `known`

    @property
    def known(self) -> dict[str, str]:
        """Each unreadable image so far: where it is -> what is wrong with it."""
        return self._without_place | {image.where: image.reason for image in self._found.values()}

    def add_from(self, split: str, reports: Iterable[Mapping[int, Unreadable]]) -> None:
        """Warn of each new image, and raise `UserError` past the budget.

        Args:
            split: The split that the images are in.
            reports: The `bad` of some of its batches, such as one from each rank.
        """
        met = {Place(split, index): image for report in reports for index, image in report.items()}
        self._warn_of_new({image.where: image.reason for place, image in met.items() if place not in self._found})
        self._found |= sorted(met.items())  # the same order, whichever rank met which image
        self._check_budget()

    def add(self, reports: Iterable[Mapping[str, str]]) -> None:
        """Like `add_from`, for reports that are shaped like `known`. These images are never checked again."""
        met = {where: reason for report in reports for where, reason in report.items()}
        self._warn_of_new(met)
        self._without_place |= sorted(met.items())
        self._check_budget()

    def _warn_of_new(self, met: Mapping[str, str]) -> None:
        for where in sorted(met.keys() - self.known.keys()):
            log.warning(f"Skipping the unreadable image {where}: {met[where]}")

    def _check_budget(self) -> None:
        known = self.known
        if len(known) > self.budget:
            raise UserError(
                f"{len(known)} images are unreadable, more than --max-bad-samples {self.budget}: "
                f"{abbreviate(known)}. Replace them, or raise the budget."
            )

    def would_exceed(self, report: Mapping[int, Unreadable]) -> bool:
        """Whether `add_from` would raise for this report."""
        return len(self.known.keys() | {image.where for image in report.values()}) > self.budget

    def check_again(self, splits: Mapping[str, Source], config: ResolvedConfig, world: World) -> None:
        """Every rank must call this. It forgets the images that can be read now, and notes where the others are.

        An image in a remote shard stays as it is, because reading it would download the whole shard.
        """
        places = [place for place in self._found if place.split in splits]
        places = [place for place in places if not fetcher_of(splits[place.split].shards)]
        if not places:
            return
        own = {place: _try(splits[place.split], place.sample, config) for place in places[world.rank :: world.size]}
        outcomes = world.merge(own)
        for place in places:
            image = outcomes[place]
            if image is None:
                del self._found[place]
            else:
                self._found[place] = image

    def state_dict(self) -> dict[str, Any]:
        """Its part of a checkpoint. `bad_samples` holds the images without a place, which in format 1 is all."""
        return {
            "bad_samples": dict(self._without_place),
            "placed_bad_samples": [[*place, *image] for place, image in self._found.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any], splits: Mapping[str, Source]) -> None:
        """Take up a checkpoint's images, which are in `splits`. Call `check_again` next."""
        self._found = _find_places(state["bad_samples"], splits)
        self._without_place = {}
        if any(fetcher_of(source.shards) for source in splits.values()):  # those were not searched
            placed = {image.where for image in self._found.values()}
            self._without_place = {where: why for where, why in state["bad_samples"].items() if where not in placed}
        for split, index, where, reason in state.get("placed_bad_samples", []):
            self._found[Place(split, index)] = Unreadable(where, reason)


def _try(source: Source, index: int, config: ResolvedConfig) -> Unreadable | None:
    """Read and decode one sample, as evaluation would. Return what is wrong with it, if anything."""
    if index >= len(source):
        return None
    pipeline = Pipeline(config, config.seed, False, None)
    pixels = np.empty((1, *height_width(config.eval_image_size), pipeline.channels), np.uint8)
    indices = np.array([index])
    rows = SampleReader(source, pipeline, forgiving=True).read_into(pixels, LocalBatch(0, indices, indices))
    return rows.bad.get(index)


def _find_places(known: Mapping[str, str], splits: Mapping[str, Source]) -> dict[Place, Unreadable]:
    """The samples that descriptions such as "/old/train/bee/1.jpg" and "1234 in /old/0.tar" may mean.

    They are found by their keys. Where a key is in several splits, `check_again` drops the samples that can be read.
    """
    if not known:
        return {}
    by_key: dict[str, Unreadable] = {}
    for where, reason in known.items():
        for key in _possible_keys(where):
            by_key[key] = Unreadable(where, reason)
    found = {}
    for split, source in splits.items():
        if not fetcher_of(source.shards):
            for index in range(len(source)):
                image = by_key.get(source.key(index))
                if image is not None:
                    found[Place(split, index)] = image
    return found


def _possible_keys(where: str) -> list[str]:
    """Each start of a description that " in " follows, and each end of its first path."""
    words = where.split(" in ")
    keys = [" in ".join(words[:count]) for count in range(1, len(words))]
    for path in {where, where.partition(" + ")[0]}:  # " + " joins the files of a stacked sample
        folders = path.split("/")
        keys += ["/".join(folders[count:]) for count in range(len(folders))]
    return keys
