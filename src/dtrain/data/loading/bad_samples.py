"""The budget of unreadable images, `--max-bad-samples`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.config.values import height_width
from dtrain.data.loading.reading import SampleReader, Unreadable
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.sources.base import Source
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log


class Place(NamedTuple):
    """Which sample an image is. Unlike the image's path, this stays the same when the data moves."""

    split: str
    sample: int


class BadSamples:
    """Counts the unreadable images, each once however many epochs or ranks meet it. `budget` of them may pass.

    Attributes:
        on_found: It is told of each new one, even of one that is too many.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.on_found: Callable[[Place], None] = lambda place: None
        self._found: dict[Place, Unreadable] = {}

    @property
    def known(self) -> dict[str, str]:
        """Each unreadable image so far: where it is -> what is wrong with it."""
        return {image.where: image.reason for image in self._found.values()}

    def add_from(self, split: str, reports: Iterable[Mapping[int, Unreadable]]) -> None:
        """Warn of each new image, and raise `UserError` past the budget.

        Args:
            split: The split that the images are in.
            reports: The `bad` of some of its batches, such as one from each rank.
        """
        met = {Place(split, index): image for report in reports for index, image in report.items()}
        for place, image in sorted(met.items()):  # the same order, whichever rank met which image
            if place not in self._found:
                self.on_found(place)
                if self.budget:
                    log.warning(f"Skipping the unreadable image {image.where}: {image.reason}")
            self._found[place] = image
        self._check_budget()

    def _check_budget(self) -> None:
        known = self.known
        if known and not self.budget:
            where, reason = next(iter(known.items()))
            raise UserError(
                f"Cannot read the image {where}: {reason}. Replace it, or allow some with --max-bad-samples N. "
                "`dtrain doctor` lists them all."
            )
        if len(known) > self.budget:
            raise UserError(
                f"{len(known)} images are unreadable, more than --max-bad-samples {self.budget}: "
                f"{abbreviate(known)}. Replace them, or raise the budget."
            )

    def check_again(self, splits: Mapping[str, Source], config: ResolvedConfig, world: World) -> None:
        """Every rank must call this. It forgets the images that can be read now, and notes where the others are.

        An image of fetched data stays as it is, because reading it would download its whole block.
        """
        places = [place for place in self._found if place.split in splits]
        places = [place for place in places if not splits[place.split].is_fetched]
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
        """Its part of a checkpoint."""
        return {"placed_bad_samples": [[*place, *image] for place, image in self._found.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up a checkpoint's images. Call `check_again` next."""
        stored = state["placed_bad_samples"]
        self._found = {Place(split, index): Unreadable(where, reason) for split, index, where, reason in stored}


def _try(source: Source, index: int, config: ResolvedConfig) -> Unreadable | None:
    """Read and decode one sample, as evaluation would. Return what is wrong with it, if anything."""
    if index >= len(source):
        return None
    pipeline = Pipeline(config, config.seed, False, None)
    pixels = np.empty((1, *height_width(config.eval_image_size), pipeline.channels), np.uint8)
    indices = np.array([index])
    rows = SampleReader(source, pipeline, forgiving=True).read_into(pixels, LocalBatch(0, indices, indices))
    return rows.bad.get(index)
