"""The difference in a metric between two models on the same images, and its statistical significance."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats.intervals import Z_95

_RESAMPLE_COUNT = 400
_DUPLICATE_KEY_STRIDE = np.uint64(0x9E3779B97F4A7C15)


class Difference(NamedTuple):
    """One model's metric minus another's.

    Attributes:
        estimate: The difference with its 95% confidence interval.
        score: Its absolute z-score, to be compared with `compute_critical_score`.
    """

    estimate: Estimate
    score: float


def make_row_keys(ids: np.ndarray) -> np.ndarray:
    """Returns a unique key for each of `ids` `[N]`.

    Duplicate images with different labels have the same id, and are distinguished by their order of occurrence.

    Examples:
        >>> len(set(make_row_keys(np.array([7, 5, 7], np.uint64))))
        3
    """
    _, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
    occurrences = np.empty(len(ids), np.uint64)
    occurrences[np.argsort(inverse, kind="stable")] = np.arange(len(ids)) - np.repeat(counts.cumsum() - counts, counts)
    return ids.astype(np.uint64) + occurrences * _DUPLICATE_KEY_STRIDE


def find_common_rows(first_ids: np.ndarray, second_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices into `first_ids` and into `second_ids` of the images that both contain.

    Examples:
        >>> find_common_rows(np.array([4, 5, 6]), np.array([6, 4]))
        (array([0, 2]), array([1, 0]))
    """
    if np.array_equal(first_ids, second_ids):
        return np.arange(len(first_ids)), np.arange(len(first_ids))
    first_keys = make_row_keys(first_ids)
    second_keys = make_row_keys(second_ids)
    return np.intersect1d(first_keys, second_keys, assume_unique=True, return_indices=True)[1:]


@functools.cache
def compute_critical_score(model_count: int) -> float:
    """Computes the z-score that no pair among `model_count` equivalent models exceeds, with a probability of 95%.

    It is the 95% quantile of Tukey's (1949) studentized range, divided by √2.

    Examples:
        >>> round(compute_critical_score(2), 2), round(compute_critical_score(10), 2)
        (1.96, 3.16)
    """
    from scipy import stats

    return float(stats.studentized_range.ppf(0.95, max(2, model_count), np.inf)) / math.sqrt(2)


def _compute_z_score(distance: float, standard_error: float) -> float:
    if distance <= 0:
        return 0.0
    return distance / standard_error if standard_error > 0 else math.inf


def estimate_unpaired_difference(first: Estimate, second: Estimate) -> Difference:
    """Estimates `first` − `second` from their intervals alone, which is conservative for any correlation.

    The z-score is 1.96 where the two intervals touch.

    Examples:
        >>> estimate_unpaired_difference(Estimate(5, 4, 6), Estimate(2, 1, 3)).estimate
        Estimate(value=3, low=1, high=5)
    """
    value = first.value - second.value
    low = first.low - second.high
    high = first.high - second.low
    half_width = value - low if value > 0 else high - value
    return Difference(Estimate(value, low, high), _compute_z_score(abs(value), half_width / Z_95))


def compute_mcnemar_score(first: np.ndarray, second: np.ndarray) -> float:
    """Computes the z-score with the p-value of McNemar's (1947) exact test of the binary arrays `first` and `second`.

    With b and c discordant pairs of the two kinds, p = 2·P(Binomial(b + c, ½) ≤ min(b, c)).

    Examples:
        >>> round(compute_mcnemar_score(np.ones(4), np.zeros(4)), 3)  # p = 1/8
        1.534
    """
    discordant_counts = np.count_nonzero(first > second), np.count_nonzero(first < second)
    return max(0.0, float(-special.ndtri(special.bdtr(min(discordant_counts), sum(discordant_counts), 0.5))))


def _bootstrap_difference(
    statistic: Callable[..., float], first: Sequence[np.ndarray], second: Sequence[np.ndarray]
) -> tuple[float, float]:
    """Returns `statistic(*first) − statistic(*second)`, and its variance under a paired bootstrap of the rows."""
    from scipy import stats

    def compute_difference(rows: np.ndarray) -> float:
        return statistic(*(column[rows] for column in first)) - statistic(*(column[rows] for column in second))

    all_rows = np.arange(len(first[0]))
    value = compute_difference(all_rows)
    if len(all_rows) < 2:
        return value, value**2
    result = stats.bootstrap(
        (all_rows,),
        compute_difference,
        n_resamples=_RESAMPLE_COUNT,
        batch=50,
        method="percentile",
        vectorized=False,
        random_state=0,
    )
    return value, float(np.nanvar(result.bootstrap_distribution))


def estimate_paired_difference(
    estimator: Estimator, first: Sequence[np.ndarray], second: Sequence[np.ndarray]
) -> Difference | None:
    """Estimates the difference in a statistic between two models, with Student's interval.

    The variance is that of the differences between the influence values, or that of a paired bootstrap. One pseudo
    observation is added in each direction, because few discordant images underestimate the variance (Bonett and Price
    2012). The interval is extended by the estimator's bias. For binary means, the z-score is that of McNemar's test.

    Args:
        estimator: The statistic.
        first: The first model's columns `[N]`.
        second: The second model's columns `[N]`, for the same images in the same order.

    Returns:
        The first model's statistic minus the second's, on the rows that are valid for both. None if it is undefined.

    Examples:
        >>> from tfrobust.stats.estimators import PROPORTION
        >>> difference = estimate_paired_difference(PROPORTION, [np.arange(1000) < 920], [np.arange(1000) < 900])
        >>> np.round(difference.estimate, 3).tolist()
        [0.02, 0.011, 0.029]
    """
    is_valid = estimator.find_valid_rows(first) & estimator.find_valid_rows(second)
    first = [column[is_valid] for column in first]
    second = [column[is_valid] for column in second]
    if np.isnan(first[0]).all() or np.isnan(second[0]).all():
        return None
    row_count = len(first[0])
    min_influence = estimator.min_influence
    if estimator.min_influence_fn:
        min_influence = max(estimator.min_influence_fn(*first), estimator.min_influence_fn(*second))
    is_binary = estimator.is_mean and not min_influence and np.isin([first[0], second[0]], (0, 1)).all()
    pseudo_influence = 1.0 if is_binary else min_influence
    if estimator.influence_fn:
        first_value, first_influences = estimator.influence_fn(*first)
        second_value, second_influences = estimator.influence_fn(*second)
        value = first_value - second_value
        influences = first_influences - second_influences
        variance = float(influences.var()) / row_count
        # If no image differs in the sample, one still may in the population.
        pseudo_influence = max(pseudo_influence, float(np.abs(influences).max())) or float(
            np.abs(first_influences).max()
        )
    else:
        assert estimator.bootstrap_fn
        value, variance = _bootstrap_difference(estimator.bootstrap_fn, first, second)
    if math.isnan(value):
        return None
    standard_error = math.sqrt(variance + 2 * (pseudo_influence / row_count) ** 2)
    half_width = float(special.stdtrit(max(1, row_count - 1), 0.975)) * standard_error
    biases = [estimator.bias_fn(*first), -estimator.bias_fn(*second)] if estimator.bias_fn else []
    upward_bias = sum(bias for bias in biases if bias > 0)
    downward_bias = -sum(bias for bias in biases if bias < 0)
    if is_binary:
        score = compute_mcnemar_score(first[0], second[0])
    else:
        score = _compute_z_score(value - upward_bias if value > 0 else -value - downward_bias, half_width / Z_95)
    return Difference(Estimate(value, value - upward_bias - half_width, value + downward_bias + half_width), score)
