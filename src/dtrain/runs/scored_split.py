"""Choosing the samples that `dtrain eval` and `dtrain predict --split` work on."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from dtrain.config import Config
from dtrain.data.facts import UNREADABLE
from dtrain.data.sampling import order
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.view import View
from dtrain.data.splits import choose_split
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runs.ancestry import history_of, open_as_trained, open_if_possible
from dtrain.runs.dataset import DRAWING, Dataset, Part, open_dataset
from dtrain.runs.inference_setup import WAY_OF_READING, TrainedWeights
from dtrain.runs.named_fields import with_groups_of_run, with_labels_of_run
from dtrain.runs.split import SETS
from dtrain.runs.split_record import (
    NOT_LOOKED_FOR,
    Ranges,
    Record,
    StoredPart,
    group_digests,
    labels_hash,
    parts_in,
    read_digests,
    rows_among,
    stand_ins_of,
    undated,
    without,
)
from dtrain.runtime.logs import log


@dataclass(frozen=True)
class ScoredSplit:
    """Some samples, and where they are from.

    Attributes:
        config: The settings that opened them.
        dataset: The data that they are in.
        name: Their split.
        source: The samples.
        is_own: Whether they are the run's own split, with the labels and the images that it had.
        left_out: How many more there were, which the weights have trained on.
    """

    config: Config
    dataset: Dataset
    name: str
    source: Source
    is_own: bool = False
    left_out: int = 0


def split_to_score(trained: TrainedWeights, wanted: str | None, world: World) -> ScoredSplit:
    """Every rank must call this. It returns the split `wanted`, less what the weights have trained on.

    Only `--split train` scores such samples.
    """
    trained = with_labels_of_run(trained, world)
    split = find_own_split(trained, wanted, world) or _open_other_split(trained, wanted, world)
    parts = parts_in(trained.header["split"]) if trained.header else {}
    if wanted == "train" and split.is_own and parts:
        return replace(split, source=without(split.source, parts["train"].left_out.rows()))
    if wanted == "train":
        return split
    source, name = split.source, trained.weights.name
    history = history_of(trained.weights, split.dataset, split.config, world)
    if not split.is_own:
        history.refuse_if_changed(name, split.dataset, split.name)
    if history.is_vague or (history.trained_on and read_digests(source, world) is None):
        log.info(f"{NOT_LOOKED_FOR.capitalize()} among what {name} has trained on.")

    seen = rows_among(source, history.trained_on, world)
    was_held_out = split.is_own and "averaged" not in (trained.header or {})  # a mean has only its first run's split
    if len(seen) == len(source) or (2 * len(seen) > len(source) and not was_held_out):
        cure = "Give --val-data with images that it never saw; or --split train, to score training images."
        if "data" in trained.flags and wanted is None and "val" in parts and parts["val"].origin == "train":
            cure += " --split val scores those of these images that the run held out."
        raise UserError(
            f"{name} has trained on {len(seen):,} of the {len(source):,} samples to be scored, such as "
            f"{source.describe(int(seen[0]))}, so too few are left for a held-out score. {cure}"
        )
    if len(seen):
        log.info(f"Left out of the score: {len(seen):,} of {len(source):,} samples, which {name} has trained on.")
    unseen = without(source, seen)
    if trained.header and not split.is_own:
        _refuse_trained_groups(unseen, trained.header["split"], name)
    return replace(split, source=unseen, left_out=len(seen))


def _open_other_split(trained: TrainedWeights, wanted: str | None, world: World) -> ScoredSplit:
    """Data that is not known to be the run's own, numbered by the head."""
    config, weights = with_groups_of_run(trained, world).config, trained.weights
    numbered = replace(config, num_classes=weights.outputs or config.num_classes)
    dataset = open_dataset(numbered, world, trained.data, head_classes=weights.classes)
    name = choose_split(dataset.splits, wanted, config.data)
    return ScoredSplit(config, dataset, name, dataset.splits[name])


def _refuse_trained_groups(source: Source, record: Record, name: str) -> None:
    """Another image of a patient whom the run has seen is not held out. But two clinics may both have a patient 7."""
    if not source.groups or "groups" not in record:
        return
    is_known = Ranges.from_stored(record["groups"]).contains(group_digests(source))
    shared = list(compress(source.groups.names, is_known))
    if shared:
        raise UserError(
            f"{name} has trained on {len(shared):,} group(s) that {source.groups.field!r} of {source.name} has too, "
            f"which would inflate the scores: {abbreviate(shared)}. Remove their rows. If they only share their names "
            "with the run's groups, rename them, or give --group-field ignore."
        )


def find_own_split(trained: TrainedWeights, wanted: str | None, world: World) -> ScoredSplit | None:
    """Every rank must call this. It returns the run's split `wanted`, or None if the flags name other samples.

    The split is found by its samples' places while the data has the same names and labels. One that the run drew is
    otherwise found by their digests, as in data that has grown, or in a packed copy.
    """
    header, flags = trained.header, trained.flags
    if header is None or f"{wanted or 'val'}_data" in flags or _draws_anew(trained, header["config"]):
        return None
    settings = header["config"]
    reading = {name: settings.get(name) for name in WAY_OF_READING if name not in flags and name in settings}
    config = replace(trained.config, **reading)
    as_trained = replace(config, max_samples=settings.get("max_samples"))
    dataset = (open_if_possible if "data" in flags else open_as_trained)(as_trained, header, world, trained.data)

    split = _by_places(trained, config, dataset, wanted, world) if dataset else None
    if split is None and _was_drawn(settings) and wanted != "test":
        if "data" in flags:  # the run's way of reading may be wrong for this data
            dataset = open_if_possible(replace(trained.config, max_samples=None), header, world, trained.data)
        split = _by_digests(trained, dataset, wanted, world) if dataset else None
    return split


def _was_drawn(settings: dict[str, Any]) -> bool:
    return bool(settings.get("val_fraction")) or settings.get("fold") is not None


def _draws_anew(trained: TrainedWeights, settings: dict[str, Any]) -> bool:
    """Whether the flags ask for another draw than the run's, or for more samples than it had."""
    given = trained.flags.keys() & {*DRAWING, "group_field"}
    changed = {name for name in given if getattr(trained.config, name) != settings.get(name)}
    if (trained.config.max_samples or 0) <= (settings.get("max_samples") or math.inf):
        changed -= {"max_samples", "balance_subset"}
    return bool(changed)


def _subset(source: Source, config: Config) -> Source:
    return order.subset(source, config.max_samples, config.seed, config.balance_subset)


def _by_places(
    trained: TrainedWeights, config: Config, dataset: Dataset, wanted: str | None, world: World
) -> ScoredSplit | None:
    assert trained.header is not None
    record, name = trained.header["split"], None
    with suppress(UserError):  # the caller's next attempt says so
        name = choose_split(dataset.splits, wanted, config.data)
    role = "train" if name == WHOLE else name
    if name is None or (role == "train" and wanted != "train"):
        return None
    if dataset.splits[name].fingerprint == record.get("fingerprints", {}).get(role):
        return ScoredSplit(config, dataset, name, _subset(dataset.splits[name], config), is_own=True)

    part = parts_in(record).get(str(role))
    if part is None or part.origin != dataset.parts[name].origin:
        return None
    whole = dataset.given[part.origin]
    if whole.fingerprint != part.fingerprint:
        return None
    if part.digests is None and not part.stand_ins.overlaps(stand_ins_of(whole)):
        return None
    source = dataset.source_of(part.part_in(dataset))
    chosen = _subset(source, config)
    has_same_labels = labels_hash(whole) == part.labels and undated(whole.version()) == undated(part.version)
    is_own = chosen is source and has_same_labels and _has_same_images(source, part, world)
    return ScoredSplit(config, dataset, name, chosen, is_own)


def _has_same_images(source: Source, part: StoredPart, world: World) -> bool:
    digests = read_digests(source, world)
    if digests is None or part.digests is None:
        return True
    return bool(((digests == part.digests) | (part.digests == UNREADABLE) | (digests == UNREADABLE)).all())


def _by_digests(trained: TrainedWeights, dataset: Dataset, wanted: str | None, world: World) -> ScoredSplit | None:
    assert trained.header is not None
    parts, name = parts_in(trained.header["split"]), wanted or "val"
    whole = dataset.given.get("train")
    if name not in parts or parts["val"].origin != "train" or whole is None or "val" in dataset.given:
        return None
    is_named = "data" in trained.flags
    known = {split: _known(parts[split]) for split in ("train", "val")}
    if is_named and wanted is None and len(rows_among(whole, known["train"] | known["val"], world)) < len(whole):
        return None  # it has new images, which the user must mean too

    rows, count = rows_among(whole, known[name], world), parts[name].rows.count()
    if 2 * len(rows) < count:
        if is_named:
            return None
        raise UserError(
            f"{whole.name} has changed, and only {len(rows):,} of the {count:,} samples of the run's {SETS[name]} are "
            "found in it. Undo the change; or give --val-data, with images that the run never saw."
        )
    log.info(f"{whole.name} is not as the run had it. It holds {len(rows):,} of the {count:,} in its {SETS[name]}.")
    dataset = replace(dataset, splits={name: View(whole, rows)}, parts={name: Part("train", rows)})
    return ScoredSplit(trained.config, dataset, name, _subset(dataset.splits[name], trained.config))


def _known(part: StoredPart) -> Ranges:
    if part.digests is None:
        return part.stand_ins
    return Ranges.of(np.setdiff1d(part.digests, np.array([UNREADABLE], np.uint64)))
