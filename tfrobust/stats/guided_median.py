"""The median of an expensive value that is known for a random subset, with a cheap guide as a control variate.

This is the difference estimator of two-phase sampling. With n known values among N guides, the distribution function is

    F(t) = meanₙ[value ≤ t] + (mean_N g − meanₙ g)

where g is the probability that value ≤ t given the guide, from a Gaussian copula of the ranks. The second term has mean
0 for any g, so a poor guide widens the confidence interval but does not reduce its coverage. Near the median, the
variance of F is

    ¼/N + (1/n − 1/N)·meanₙ([value ≤ t] − g)²
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from tfrobust.core.results import Estimate
from tfrobust.stats import intervals

_MIN_VALUE_COUNT = 32
_MAX_CORRELATION = 0.995


class _Distribution(NamedTuple):
    """The sorted known `values`, F at those values, and the standard error of F near the median."""

    values: np.ndarray
    probabilities: np.ndarray
    standard_error: float

    def compute_quantile(self, probability: float) -> float:
        return float(np.interp(probability, self.probabilities, self.values))


def _compute_normal_scores(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns the standard normal quantiles of the midranks of `values` in `reference`."""
    reference = np.sort(reference)
    ranks = (np.searchsorted(reference, values, "left") + np.searchsorted(reference, values, "right") + 1) / 2
    return special.ndtri(ranks / (len(reference) + 1))


def _estimate_distribution(values: np.ndarray, guides: np.ndarray) -> _Distribution:
    known = np.flatnonzero(~np.isnan(values))
    known = known[np.argsort(values[known], kind="stable")]
    count = len(known)
    value_scores = _compute_normal_scores(values[known], values[known])
    guide_scores = _compute_normal_scores(guides, guides[known])
    norm_product = math.sqrt(np.square(value_scores).sum() * np.square(guide_scores[known]).sum())
    correlation = np.clip(value_scores @ guide_scores[known] / norm_product if norm_product else 0, 0, _MAX_CORRELATION)
    # g, with a row for each known value and a column for each unique guide score.
    unique_scores, columns, score_counts = np.unique(guide_scores, return_inverse=True, return_counts=True)
    conditional = special.ndtr((value_scores[:, None] - correlation * unique_scores) / math.sqrt(1 - correlation**2))
    known_conditional = conditional[:, columns[known]]
    weights = score_counts / len(guides)
    empirical = (np.arange(count) + 0.5) / count
    probabilities = np.maximum.accumulate(empirical + conditional @ weights - known_conditional.mean(axis=1))

    # Few residuals are large at any one t, so they are pooled over the central fifth of the distribution.
    center = np.flatnonzero(np.abs(empirical - 0.5) < 0.1)
    observed_variance = np.square((np.arange(count) <= center[:, None]) - known_conditional[center]).mean()
    expected_variance = ((conditional[center] * (1 - conditional[center])) @ weights).mean()
    variance = 0.25 / len(values) + (1 / count - 1 / len(values)) * max(observed_variance, expected_variance)
    return _Distribution(values[known], probabilities, math.sqrt(variance))


def _can_use_guides(values: np.ndarray) -> bool:
    return _MIN_VALUE_COUNT <= int(np.count_nonzero(~np.isnan(values))) < len(values)


def compute_guided_median(values: np.ndarray, guides: np.ndarray) -> float:
    """Computes the t at which F(t) = ½. If all values are known, or fewer than 32, it is their sample median.

    Args:
        values: Finite values `[N]`, with NaN where unknown.
        guides: Values `[N]` that correlate with `values`. Only their ranks are used.

    Returns:
        The median, or NaN if no value is known.

    Examples:
        >>> values = np.where(np.arange(101) % 2 & (np.arange(101) < 80), 2.0 * np.arange(101), np.nan)
        >>> float(np.nanmedian(values)), round(compute_guided_median(values, np.arange(101)), -1)
        (80.0, 100.0)
    """
    if _can_use_guides(values):
        return _estimate_distribution(values, guides).compute_quantile(0.5)
    return float(np.median(known_values)) if len(known_values := values[~np.isnan(values)]) else math.nan


def estimate_guided_median(values: np.ndarray, guides: np.ndarray) -> Estimate:
    """Computes `compute_guided_median` with its 95% confidence interval: the t at which F(t) is consistent with ½.

    Args:
        values: Finite values `[N]`, with NaN where unknown.
        guides: Values `[N]` that correlate with `values`. Only their ranks are used.

    Returns:
        The estimate. If all values are known, or fewer than 32, it is `estimate_median` of the known values.
    """
    if not _can_use_guides(values):
        return intervals.estimate_median(values[~np.isnan(values)])
    distribution = _estimate_distribution(values, guides)
    # The standard error is estimated from the values near the median, so it gets a quarter of the degrees of freedom.
    half_width = float(special.stdtrit(len(distribution.values) // 4, 0.975)) * distribution.standard_error
    return Estimate(*map(distribution.compute_quantile, (0.5, 0.5 - half_width, 0.5 + half_width)))
