"""Metrics and curves of one class against the rest: recall, precision, F1, average precision, ROC.

`is_positive` `[N]` marks the images of the class, `is_predicted` `[N]` those that the model assigns to it, and
`weights` `[N]` undo any oversampling.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfrobust.core.results import Estimate, Estimator, round_points
from tfrobust.stats import intervals
from tfrobust.stats.estimators import make_mean_estimator

_CURVE_POINT_COUNT = 40


def estimate_recall(values: np.ndarray) -> Estimate:
    """Estimates the mean p of `values` `[n]` in [0, 1]: whether, or how often, each image of a class is recognized.

    The effective sample size is p(1−p)/variance and at least n. The variance allows for two more outliers.

    Examples:
        >>> np.round(estimate_recall(np.arange(100) < 90), 3).tolist()
        [0.9, 0.826, 0.948]
    """
    values = np.asarray(values, np.float64)
    count = len(values)
    mean = float(values.mean())
    variance = values.var() / count + 2 * (max(mean, 1 - mean) / count) ** 2
    return intervals.estimate_small_sample_proportion(mean, max(count, mean * (1 - mean) / variance))


def _make_ratio_estimator(
    select_trials: Callable[[np.ndarray, np.ndarray], np.ndarray],
    transform: Callable[[float], float] = lambda ratio: ratio,
    slope_fn: Callable[[float], float] = lambda ratio: 1.0,
) -> Estimator:
    """Returns the estimator of an increasing `transform` of the fraction of true positives among some images.

    Args:
        select_trials: Returns the mask of those images from `is_positive` and `is_predicted`.
        transform: Maps the fraction to the metric.
        slope_fn: The derivative of `transform`.
    """

    def compute_ratio(
        is_positive: np.ndarray, is_predicted: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Returns the fraction, or NaN without any trial, and each image's share `[N]` of the trials."""
        shares = weights * select_trials(is_positive, is_predicted)
        if not (total := shares.sum()):
            return math.nan, shares
        return min(1.0, float(shares[is_positive & is_predicted].sum() / total)), shares / total

    def estimate(*columns: np.ndarray) -> Estimate | None:
        ratio, shares = compute_ratio(*columns)
        if math.isnan(ratio):
            return None
        bounds = intervals.estimate_small_sample_proportion(ratio, intervals.compute_kish_size(shares))
        return Estimate(*map(transform, bounds))

    def compute_influences(
        is_positive: np.ndarray, is_predicted: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        ratio, shares = compute_ratio(is_positive, is_predicted, weights)
        return transform(ratio), slope_fn(ratio) * len(shares) * shares * ((is_positive & is_predicted) - ratio)

    def compute_min_influence(*columns: np.ndarray) -> float:
        ratio, shares = compute_ratio(*columns)
        return slope_fn(ratio) * len(shares) * float(shares.max())

    return Estimator(interval_fn=estimate, influence_fn=compute_influences, min_influence_fn=compute_min_influence)


def _count_above_thresholds(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Uses each of the T distinct `scores` of the positives as a threshold, in ascending order.

    Returns:
        The number `[N]` of thresholds that each image reaches, and the weighted counts `[T]` of the true and the false
        positives at each threshold.
    """
    thresholds = np.unique(scores[is_positive])
    levels = np.searchsorted(thresholds, scores, side="right")
    true_positives, false_positives = (
        np.bincount(levels, weights * mask, len(thresholds) + 1)[:0:-1].cumsum()[::-1]
        for mask in (is_positive, ~is_positive)
    )
    return levels, true_positives, false_positives


def compute_average_precision_influences(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Computes the mean over the positives of the precision at their `scores` `[N]`, as scikit-learn does.

    Returns:
        The average precision, or NaN without a positive, and its influence values `[N]` by the delta method.

    Examples:
        >>> compute_average_precision_influences(np.array([3, 2, 1]), np.array([False, True, False]), np.ones(3))[0]
        0.5
    """
    if not is_positive.any():
        return math.nan, np.zeros(len(scores))
    levels, true_positives, false_positives = _count_above_thresholds(scores, is_positive, weights)
    totals = true_positives + false_positives
    precisions = true_positives / totals
    recall_steps = -np.diff(true_positives, append=0) / true_positives[0]
    value = min(1.0, float(recall_steps @ precisions))
    positive_slopes = (recall_steps * (1 - precisions) / totals).cumsum() + (precisions - value) / true_positives[0]
    negative_slopes = np.append(0, -(recall_steps * precisions / totals).cumsum())
    slopes = np.where(is_positive, positive_slopes[levels - 1], negative_slopes[levels])
    return value, slopes * weights * len(scores)


def estimate_average_precision(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> Estimate | None:
    """Estimates the average precision p of `scores` `[N]`, or returns None without a positive.

    The interval is that of a proportion of the n positives (Boyd et al. 2013), or of p(1−p)/variance if that is less.
    """
    value, influences = compute_average_precision_influences(scores, is_positive, weights)
    if math.isnan(value):
        return None
    count = float(is_positive.sum())
    variance = float(influences.var()) / len(scores)
    if 0 < value * (1 - value) < count * variance:
        count = value * (1 - value) / variance
    return intervals.estimate_small_sample_proportion(value, count)


def compute_curves(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """Computes the precision and the false positive rate at up to 40 ascending recalls. Both classes must occur.

    Examples:
        >>> compute_curves(np.array([3, 2, 1]), np.array([True, False, True]), np.ones(3))["precision"]
        [1.0, 0.666667]
    """
    _, true_positives, false_positives = _count_above_thresholds(scores, is_positive, weights)
    points = np.unique(np.linspace(0, len(true_positives) - 1, _CURVE_POINT_COUNT).round().astype(int))[::-1]
    return {
        "prevalence": round_points(true_positives[0] / weights.sum()),
        "recall": round_points(true_positives[points] / true_positives[0]),
        "precision": round_points((true_positives / (true_positives + false_positives))[points]),
        "false_positive_rate": round_points(false_positives[points] / weights[~is_positive].sum()),
    }


# The column is NaN for the images of other classes.
RECALL = make_mean_estimator(estimate_recall)
# The columns of both are `is_positive`, `is_predicted` and `weights`. F1 is 2J/(1+J), where J = TP/(TP + FP + FN).
PRECISION = _make_ratio_estimator(lambda _, is_predicted: is_predicted)
F1 = _make_ratio_estimator(np.logical_or, lambda ratio: 2 * ratio / (1 + ratio), lambda ratio: 2 / (1 + ratio) ** 2)
AVERAGE_PRECISION = Estimator(
    interval_fn=estimate_average_precision,
    influence_fn=compute_average_precision_influences,
    min_influence_fn=lambda scores, is_positive, _: len(scores) / max(1, is_positive.sum()),
)
