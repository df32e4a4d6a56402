"""Reading and rendering samples into a batch, and what becomes of those that cannot be read."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from dtrain.config import ResolvedConfig
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.sources.base import Source
from dtrain.data.transforms.decode import Picture, decode
from dtrain.data.transforms.pipeline import Draws, Pipeline
from dtrain.distributed.world import World
from dtrain.errors import BadImage, UserError, abbreviate
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import key, preserve_global_rng, seed_global_rng

LEFT_OUT = -1  # the index of a row that holds no sample
_MAX_TRIES = 100  # the samples tried for one row in training
# A *group* of samples is read first and then rendered together. These limits bound the memory that it holds.
_MOST_SAMPLES_IN_GROUP = 32
_MOST_VALUES_IN_GROUP = 16_000_000


class Unreadable(NamedTuple):
    """An image that cannot be read."""

    where: str  # as `Source.describe` puts it
    reason: str


class RowsRead(NamedTuple):
    """What went into some rows of a batch, besides the pixels."""

    indices: list[int]  # for each row, the sample that it holds, or LEFT_OUT
    labels: np.ndarray  # for each row that holds a sample, its label
    bad: dict[int, Unreadable]  # by their indices


class _Opened(NamedTuple):
    pictures: list[Picture]
    label: Any


class SampleReader:
    """Reads and renders samples. It keeps no state, so threads may share one.

    An unreadable image is an error unless `forgiving`. If it is forgiven, evaluation leaves its row out. In
    training the next readable sample stands in: that one is likely in the same block, and no rank falls short.
    """

    def __init__(self, source: Source, pipeline: Pipeline, forgiving: bool) -> None:
        self._source = source
        self._pipeline = pipeline
        self._forgiving = forgiving
        #: A user's data set or transform draws from the global generators, so they are seeded for each sample.
        self.runs_user_code = source.runs_user_code or pipeline.user_transform is not None

    def read_into(
        self, out: np.ndarray, samples: LocalBatch, is_cancelled: Callable[[], bool] = lambda: False
    ) -> RowsRead:
        """Render `samples` into `out`, uint8 [N, H, W, C]. The global generators are left as they were.

        It asks `is_cancelled` before each sample, and raises `CancelledError` if that says so.
        """
        wanted = samples.indices.tolist()
        draws = self._pipeline.draw(samples.epoch, samples.positions, samples.indices)
        found: list[tuple[int, Any] | None] = []  # for each row, its sample's index and label
        bad: dict[int, Unreadable] = {}
        with preserve_global_rng() if self.runs_user_code else nullcontext():
            while (first := len(found)) < len(wanted):
                group = self._open_group(wanted[first : first + _MOST_SAMPLES_IN_GROUP], is_cancelled)
                end = first + max(len(group), 1)
                if group and self._render_group(group, draws[first:end], out[first:end]):
                    found += zip(wanted[first:end], (sample.label for sample in group), strict=True)
                    continue
                for row in range(first, end):  # one by one, which finds an unreadable sample and its stand-in
                    if is_cancelled():
                        raise CancelledError
                    seed = None
                    if self.runs_user_code:
                        seed = key("sample", self._pipeline.seed, samples.epoch, int(samples.positions[row]))
                    found.append(self._read_row(wanted[row], draws[row], seed, out=out[row], bad=bad))
        indices = [sample[0] if sample else LEFT_OUT for sample in found]
        # One array is far quicker to send to another process than many NumPy scalars.
        return RowsRead(indices, np.array([sample[1] for sample in found if sample]), bad)

    def _open_group(self, indices: list[int], is_cancelled: Callable[[], bool]) -> list[_Opened]:
        """Open the first few of these samples: as many as a group may hold, and none from an unreadable one on."""
        group: list[_Opened] = []
        if self.runs_user_code:  # it is seeded for each sample, and may return the same array each time
            return group
        values = 0
        with suppress(BadImage):
            for index in indices:
                if is_cancelled():
                    raise CancelledError
                images, label = self._source.read(index)
                pictures = self._pipeline.open(images)
                group.append(_Opened(pictures, label))
                values += len(pictures) * math.prod(pictures[0].shape)
                if values > _MOST_VALUES_IN_GROUP:
                    break
        return group

    def _render_group(self, group: list[_Opened], draws: list[Draws], out: np.ndarray) -> bool:
        """Return whether all its samples could be decoded."""
        try:
            self._pipeline.render_rows([sample.pictures for sample in group], draws, out)
        except BadImage:
            return False
        return True

    def _read_row(
        self, wanted: int, draws: Draws, seed: int | None, out: np.ndarray, bad: dict[int, Unreadable]
    ) -> tuple[int, Any] | None:
        """Render the sample `wanted`, or a stand-in, into `out`, and return its index and its label.

        Those that cannot be read are added to `bad`.
        """
        source = self._source
        tries = _MAX_TRIES if self._pipeline.train else 1
        for offset in range(tries):
            index = (wanted + offset) % len(source)
            if seed is not None:
                seed_global_rng(seed)
            try:
                images, label = source.read(index)
                self._pipeline.render(images, draws, out)
            except BadImage as error:
                if not self._forgiving:
                    raise source.unreadable(index, error) from None
                bad[index] = Unreadable(source.describe(index), str(error))
            else:
                return index, label
        if self._pipeline.train:
            raise UserError(f"{_MAX_TRIES} images in a row are unreadable, from {source.describe(wanted)} on.")
        return None


class Place(NamedTuple):
    """Which sample an image is. Unlike the image's path, this stays the same when the data moves."""

    split: str
    sample: int


class BadSamples:
    """Counts the unreadable images, each once however many epochs or ranks meet it. `budget` of them may pass.

    Attributes:
        on_found: It is told of each new one, even of one that is too many.
        is_exceeded: Whether `add_from` has raised.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.on_found: Callable[[Place], None] = lambda place: None
        self.is_exceeded = False
        self._found: dict[Place, Unreadable] = {}

    @property
    def known(self) -> dict[str, str]:
        """Each unreadable image so far: where it is -> what is wrong with it."""
        return {image.where: image.reason for image in self._found.values()}

    def add_from(self, split: str, reports: Iterable[Mapping[int, Unreadable]]) -> None:
        """Warn of each new image, and raise `UserError` past the budget.

        It then keeps none of `reports`, so its state is still that of a run which has yet to meet them.

        Args:
            split: The split that the images are in.
            reports: The `bad` of some of its batches, such as one from each rank.
        """
        met = {Place(split, index): image for report in reports for index, image in report.items()}
        met = dict(sorted(met.items()))  # the same order, whichever rank met which image
        for place, image in met.items():
            if place not in self._found:
                self.on_found(place)
                if self.budget:
                    log.warning(f"Skipping the unreadable image {image.where}: {image.reason}")
        found = self._found | met
        self._check_budget({image.where: image.reason for image in found.values()})
        self._found = found

    def _check_budget(self, known: dict[str, str]) -> None:
        if len(known) <= self.budget:
            return
        self.is_exceeded = True
        if not self.budget:
            where, reason = next(iter(known.items()))
            raise UserError(
                f"Cannot read the image {where}: {reason}. Replace it, or allow some with --max-bad-samples N. "
                "`dtrain doctor` lists them all."
            )
        raise UserError(
            f"{len(known)} images are unreadable, more than --max-bad-samples {self.budget}: "
            f"{abbreviate(known)}. Replace them, or raise the budget."
        )

    def check_again(self, splits: Mapping[str, Source], config: ResolvedConfig, world: World) -> None:
        """Every rank must call this. It forgets the images that can be read now, and notes where the others are.

        An image of fetched data stays as it is, because reading it would download its whole block.
        """
        places = [place for place in self._found if place.split in splits and not splits[place.split].is_fetched]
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
    """Read and decode one sample. Return what is wrong with it, if anything."""
    if index >= len(source):
        return None
    try:
        with preserve_global_rng():
            images, _ = source.read(index)
        for image in images:
            decode(image, config.channels // len(images), config.pixel_range)
    except BadImage as error:
        return Unreadable(source.describe(index), str(error))
    return None
