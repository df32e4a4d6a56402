"""How much a score would vary with another sample of the same size: 95% intervals, by the bootstrap.

A *resample* draws as many groups as the split has, with replacement. A sample without a group is a group of its own.
The resample is held as a weight for each sample, which says how often that sample was drawn::

    bootstrap = Bootstrap(len(hits), groups)
    low, high = bootstrap.interval(mean_of(100.0 * hits, low=0, high=100))

The spread of the score over the resamples is its standard error, and the interval is built from that. The resamples'
own percentiles would do worse: they cover too little with few groups or near 100%, and a macro average over many
small classes can lie outside them altogether.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dtrain.runtime.seeding import hashed, key

FEWEST_RESAMPLES = 200  # these give a standard error to within about 5%
FEW_GROUPS = 20  # with fewer, an interval is rough
_MOST_RESAMPLES = 1000
_WORK_OF_ALL_RESAMPLES = 20_000_000
_RESAMPLES_AT_ONCE = 50
# The 97.5% points of the normal distribution, and of Student's t with 1, 2 and 3 degrees of freedom.
_NORMAL_POINT = 1.959964
_FIRST_T_POINTS = (12.7062, 4.3027, 3.1824)


@dataclass(frozen=True)
class Statistic:
    """A score as a function of the samples' weights.

    Attributes:
        of_weights: From float32 [samples, resamples] to the score of each resample, which is NaN if it has none.
        low: The least that the score can be.
        high: The most.
        is_slow: Whether it can afford only the fewest resamples.
        trials: For a score that rests on fewer samples than the split has, such as a rare class's, their number.
    """

    of_weights: Callable[[np.ndarray], np.ndarray]
    low: float = -math.inf
    high: float = math.inf
    is_slow: bool = False
    trials: float = math.inf


def weighted_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[columns, resamples], from float64 `values` [samples, columns] and `weights` [samples, resamples]."""
    return values.T @ weights / weights.sum(0, dtype=np.float64)


def mean_of(values: np.ndarray, low: float = -math.inf, high: float = math.inf) -> Statistic:
    """The mean of one value for each sample."""
    column = values.astype(np.float64)[:, None]
    return Statistic(lambda weights: weighted_means(column, weights)[0], low, high)


def difference(first: Statistic, second: Statistic) -> Statistic:
    """`first` less `second`, for two models on the same samples in the same order. Its interval is a paired one."""
    return Statistic(lambda weights: first.of_weights(weights) - second.of_weights(weights))


class Bootstrap:
    """Resamples of one split. They are a function of its size and groups alone, and so the same on any ranks.

    Args:
        samples: The number of samples.
        groups: Each sample's group, as a name or a number; or None if the samples are independent.
    """

    def __init__(self, samples: int, groups: np.ndarray | None = None) -> None:
        _, self._group_of_sample, sizes = np.unique(
            np.arange(samples) if groups is None else groups, return_inverse=True, return_counts=True
        )
        self.group_count = len(sizes)
        # Groups of unequal sizes say as much as this many equal ones (Kish, 1965).
        self._effective_groups = samples**2 / float(np.square(sizes).sum())

    def estimate(self, statistic: Statistic) -> float:
        """The score of the split itself."""
        with np.errstate(all="ignore"):
            return float(statistic.of_weights(np.ones((len(self._group_of_sample), 1), np.float32))[0])

    def interval(self, statistic: Statistic) -> tuple[float, float]:
        """The 95% interval. Both ends are NaN if there is only one group, or if most resamples have no score.

        Its shape follows the score's bounds. A percentage has two, and gets Wilson's interval. A loss or R² has one,
        and gets Student's on a log scale. A difference has none, and gets Student's.
        """
        estimate = self.estimate(statistic)
        if self.group_count < 2 or not math.isfinite(estimate):
            return math.nan, math.nan
        error = self._standard_error(statistic)
        if math.isnan(error):
            return math.nan, math.nan
        point = _t_point(self._effective_groups - 1)

        low, high = statistic.low, statistic.high
        if math.isfinite(low) and math.isfinite(high):
            share = min(max((estimate - low) / (high - low), 0), 1)
            variance = (error / (high - low)) ** 2
            # No resample changes a perfect score. It rests on its samples, of which a group's count as one.
            trials = self._effective_groups * min(statistic.trials / len(self._group_of_sample), 1)
            if variance > 1e-18 and 0 < share < 1:
                trials = share * (1 - share) / variance  # so many independent trials would have this variance
            least, most = _wilson(share, trials, point)
            return low + least * (high - low), low + most * (high - low)
        if math.isfinite(low) and estimate > low:
            nearer, further = _on_log_scale(estimate - low, point * error)
            return low + nearer, low + further
        if math.isfinite(high) and estimate < high:
            nearer, further = _on_log_scale(high - estimate, point * error)
            return high - further, high - nearer
        return estimate - point * error, estimate + point * error

    def _standard_error(self, statistic: Statistic) -> float:
        affordable = 0 if statistic.is_slow else _WORK_OF_ALL_RESAMPLES // len(self._group_of_sample)
        count = min(max(affordable, FEWEST_RESAMPLES), _MOST_RESAMPLES)
        with np.errstate(all="ignore"):
            starts = range(0, count, _RESAMPLES_AT_ONCE)
            scores = np.concatenate([statistic.of_weights(self._weights(start)) for start in starts])
        defined = scores[np.isfinite(scores)]
        if len(defined) < len(scores) / 2:
            return math.nan
        groups = max(self._effective_groups, 2)
        return float(defined.std(ddof=1)) * math.sqrt(groups / (groups - 1))  # resampling understates it by this much

    def _weights(self, first: int) -> np.ndarray:
        """The resamples from number `first` on, as float32 [samples, resamples]."""
        count = self.group_count
        times_drawn = np.empty((count, _RESAMPLES_AT_ONCE), np.float32)
        for column in range(_RESAMPLES_AT_ONCE):
            draws = hashed(key("bootstrap", first + column), np.arange(count)) % np.uint64(count)
            times_drawn[:, column] = np.bincount(draws.astype(np.int64), minlength=count)
        return times_drawn[self._group_of_sample]


def _wilson(share: float, trials: float, point: float) -> tuple[float, float]:
    """Wilson's interval for a proportion. It stays within 0 and 1, and has a width even at those."""
    pull = point**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half_width = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(centre - half_width, 0), min(centre + half_width, 1)


def _on_log_scale(value: float, margin: float) -> tuple[float, float]:
    """An interval for a positive value, such as a loss, whose errors are larger upwards than downwards."""
    factor = math.exp(min(margin / value, 50))
    return value / factor, value * factor


def _t_point(freedom: float) -> float:
    """The 97.5% point of Student's t. From 4 degrees of freedom on, this series is within 0.2% of it."""
    if freedom < 4:
        return _FIRST_T_POINTS[max(int(freedom), 1) - 1]
    z = _NORMAL_POINT
    terms = ((z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
