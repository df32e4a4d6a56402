"""The mean of several checkpoints' weights, and the header of the run that it makes.

A mean is a good model only if the weights have a common origin. Two nets that were trained from different random
starts number their features differently, and their mean is noise.
"""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from dtrain.config.values import flag, names_code
from dtrain.errors import UserError
from dtrain.models.weights import Weights
from dtrain.runs.checkpoint import State
from dtrain.runs.split_record import Ranges, Record, parts_in
from dtrain.runtime.seeding import digest

# The settings that decide what the weights mean. Weights that differ in others, such as --lr, may be averaged.
_MUST_AGREE = ("task", "model_args", "image_size", "mean", "std", "pixel_range")


class Average:
    """The mean of the checkpoints that have been added. It holds only their sum and the first of them.

    Attributes:
        first: The checkpoint whose settings and split the average takes.
        differing: The names of the tensors that are not the same in all.
    """

    def __init__(self, first: Weights) -> None:
        self.first = first
        self.differing: set[str] = set()
        self._state = cast(Mapping[str, Any], first.state)
        self._headers = [cast(State, first.header)]
        self._digests = [first.digest]
        self._origins = _origins(first)
        # Whole numbers, such as indices and counts, stay the first's. In float64, equal weights keep their bits.
        self._sums = {
            name: value.to(torch.float64, copy=True)
            for name, value in self._state.items()
            if isinstance(value, Tensor) and value.is_floating_point()
        }

    def add(self, other: Weights) -> None:
        """Raises `UserError` if `other` does not belong with those so far."""
        difference = _difference(self.first, other)
        if difference:
            raise UserError(
                f"{self.first.name} and {other.name} differ in {difference}, so they have no mean. Name checkpoints "
                "of one model for the same classes and input."
            )
        origins = _origins(other)
        if self._origins.isdisjoint(origins):
            raise UserError(
                f"{self.first.name} and {other.name} began from different weights, so their mean would be noise. Name "
                "checkpoints of one run, or of runs that have the same --pretrained or --resume-from."
            )
        self._origins |= origins
        self._headers.append(cast(State, other.header))
        self._digests.append(other.digest)
        state = cast(Mapping[str, Any], other.state)
        for name, total in self._sums.items():
            total += state[name]
            if not torch.equal(state[name], self._state[name]):
                self.differing.add(name)

    def weights(self) -> dict[str, Any]:
        """The mean, as a `state_dict`."""
        count = len(self._headers)
        means = {name: (total / count).to(self._state[name].dtype) for name, total in self._sums.items()}
        return {**self._state, **means}

    def header(self, also_seen: Ranges) -> State:
        """The first's, for a run that has trained on all that any of them has, and on the samples `also_seen`."""
        return self._headers[0] | {
            "id": digest(*self._digests),
            "averaged": [header["id"] for header in self._headers],
            "step": max(header["step"] for header in self._headers),
            "split": _joined([header["split"] for header in self._headers], also_seen),
            "frozen": [],
            "trial_losses": [],  # they were of the first's weights
        }


def _difference(first: Weights, other: Weights) -> str | None:
    """What keeps the two from being weights of one model, in words."""
    if first.settings["model"] != other.settings["model"] and not names_code(first.settings["model"]):
        return f"--model ({first.settings['model']}, {other.settings['model']})"
    if first.classes != other.classes:
        return "their classes, or the order of those"
    for name in _MUST_AGREE:
        if first.settings.get(name) != other.settings.get(name):
            return f"{flag(name)} ({first.settings.get(name)}, {other.settings.get(name)})"
    return None if _shapes(first) == _shapes(other) else "their models' layers"


def _shapes(weights: Weights) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in (weights.state or {}).items()}


def _origins(weights: Weights) -> set[str]:
    """Marks of what these weights have descended from: their own run, its parents, or else its starting weights."""
    header = cast(State, weights.header)
    origins = {header["id"], *header.get("averaged", ())}
    parents = [parent for setting, parent in header["parents"].items() if setting != "teacher"]
    for parent in parents:
        origins |= {parent.get("run"), parent["weights"]} - {None}
    if header["starting_weights"]:  # a model of the user's, whose head may be new each time
        sizes = {name: shape.numel() for name, shape in _shapes(weights).items() if name in header["starting_weights"]}
        largest = max(sizes, key=sizes.__getitem__)
        origins.add(" ".join(f"{number:.5g}" for number in header["starting_weights"][largest]))
    elif not parents:
        origins.add(f"--seed {weights.settings['seed']}")
    return origins


def _joined(records: list[Record], also_seen: Ranges) -> Record:
    """The first's split. What the others have trained on is inherited, and so is left out of every score."""
    first, *others = records
    if any("fingerprints" in record for record in records):
        if also_seen or any(record.get("fingerprints") != first.get("fingerprints") for record in others):
            raise UserError(
                "One of these checkpoints has no digests of what it trained on, so no score of the mean could be "
                "trusted. Average it only with checkpoints of its own run, and on that run's data."
            )
        return first
    inherited = Ranges.from_stored(first["inherited"]) | also_seen
    for record in others:
        inherited |= Ranges.from_stored(record["inherited"]) | parts_in(record)["train"].used()
    return {**first, "inherited": inherited.stored()}
