"""Dividing samples into parts, for `--folds` and for `--val-fraction` with groups. It is part of the stored format.

A *group* is a set of samples that must stay together, such as one patient's. A *stratum* is a set of samples, such as
a class, of which each part should get its fair share.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from dtrain.data.index.categories import Categories
from dtrain.runtime.seeding import digest, key, permute


def deal_samples(strata: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each sample's fold. The folds' sizes differ by one at most, and so do their counts of each stratum."""
    shuffled = permute(np.arange(len(strata)), len(strata), key("folds", seed))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    fold_of_sample = np.empty(len(strata), np.int64)
    fold_of_sample[by_stratum] = np.arange(len(strata)) % folds
    return fold_of_sample


def deal_groups(strata: np.ndarray, groups: Categories, shares: Sequence[float], seed: int) -> np.ndarray:
    """Each sample's part. No group is parted, and no part stays empty if there are enough groups.

    The groups that are hardest to balance go first: large ones, and those that hold much of a rare stratum. Each joins
    the part that is furthest behind in that group's strata, among the parts that still have room. The result depends
    on the groups' names and contents, and not on the order of the samples, so packing the data leaves it alone.

    Args:
        strata: int [samples].
        groups: Each sample's group.
        shares: The fraction of the samples that each part should get.
        seed: Varies the order of the groups.
    """
    contents = _contents_of_groups(strata, groups)
    group_sizes = np.bincount(groups.codes).tolist()

    def difficulty(group: int) -> float:
        jitter = 1 + int(digest("folds", seed, groups.names[group])[:13], 16) / 16**13  # from 1 to 2
        return jitter * math.fsum(portion * portion for portion in contents[group].values())

    parts = [_Part(share, len(strata)) for share in shares]
    part_of_group = np.empty(len(contents), np.int64)
    for dealt, group in enumerate(sorted(range(len(contents)), key=difficulty, reverse=True)):
        content, size = contents[group], group_sizes[group]
        empty = [part for part in parts if not part.size]
        if len(empty) == len(contents) - dealt:
            candidates = empty
        else:
            candidates = [part for part in parts if part.has_room(size)] or parts
        chosen = min(candidates, key=lambda part: part.cost(content))
        chosen.add(content, size)
        part_of_group[group] = parts.index(chosen)
    return part_of_group[groups.codes]


def keep_copies_together(
    parts: np.ndarray, strata: np.ndarray, originals: np.ndarray, groups: Categories | None
) -> np.ndarray:
    """`parts`, changed so that all copies of an image are in one part, and still no group is parted.

    Only samples that must move do so. Data without copies is therefore divided as if nobody had looked for any.

    Args:
        parts: int [samples], each sample's part.
        strata: int [samples].
        originals: int [samples], the index of the first sample that has the same image as each.
        groups: Each sample's group. Groups that share an image go together.
    """
    units = originals if groups is None else _linked_groups(groups, originals)
    torn = np.flatnonzero(np.isin(units, units[parts != parts[originals]]))
    members: dict[int, list[int]] = defaultdict(list)
    for row, unit in zip(torn.tolist(), units[torn].tolist(), strict=True):
        members[unit].append(row)

    # Each torn unit joins the part that has got back the least of what it had of that stratum. Part 0 wins a tie.
    had = Counter(zip(strata[torn].tolist(), parts[torn].tolist(), strict=True))
    got_back: Counter[tuple[int, int]] = Counter()
    parts = parts.copy()
    for rows in sorted(members.values(), key=len, reverse=True):
        places = set(zip(strata[rows].tolist(), parts[rows].tolist(), strict=True))
        _, chosen = min((got_back[stratum, part] / had[stratum, part], part) for stratum, part in places)
        got_back.update((stratum, chosen) for stratum in strata[rows].tolist())
        parts[rows] = chosen
    return parts


def _linked_groups(groups: Categories, originals: np.ndarray) -> np.ndarray:
    """For each sample, the lowest of the groups that a chain of shared images links to its own."""
    copies = np.flatnonzero(groups.codes != groups.codes[originals])
    ends = groups.codes[copies], groups.codes[originals[copies]]
    lowest = np.arange(len(groups.names))
    while (lowest[ends[0]] != lowest[ends[1]]).any():
        lower = np.minimum(lowest[ends[0]], lowest[ends[1]])
        for end in ends:
            np.minimum.at(lowest, end, lower)
        lowest = lowest[lowest]
    return lowest[groups.codes]


def _contents_of_groups(strata: np.ndarray, groups: Categories) -> list[dict[int, float]]:
    """For each group, the strata that it has samples of, each with the fraction of that stratum that they make up."""
    _, stratum_of_sample, stratum_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(groups.codes * len(stratum_sizes) + stratum_of_sample, return_counts=True)
    group_of_pair, stratum_of_pair = np.divmod(pairs, len(stratum_sizes))
    portions = counts / stratum_sizes[stratum_of_pair]
    contents: list[dict[int, float]] = [{} for _ in groups.names]
    for group, stratum, portion in zip(
        group_of_pair.tolist(), stratum_of_pair.tolist(), portions.tolist(), strict=True
    ):
        contents[group][stratum] = portion
    return contents


class _Part:
    """One part as it fills. Its sums are Python's own, which unlike a BLAS round alike on every machine."""

    def __init__(self, share: float, all_samples: int) -> None:
        self.size = 0
        self._share = share
        self._fair_size = share * all_samples
        self._held: dict[int, float] = {}  # the fraction of each stratum

    def has_room(self, group_size: int) -> bool:
        """Whether such a group would bring the part nearer to its fair size."""
        return self.size + group_size / 2 <= self._fair_size

    def cost(self, content: dict[int, float]) -> tuple[float, float]:
        """How much a group would add to the squared error of the strata's shares. The emptier part wins a tie."""
        growth = math.fsum(portion * (2 * self._held.get(stratum, 0) + portion) for stratum, portion in content.items())
        return growth / self._share, self.size / self._share

    def add(self, content: dict[int, float], group_size: int) -> None:
        self.size += group_size
        for stratum, portion in content.items():
            self._held[stratum] = self._held.get(stratum, 0) + portion
