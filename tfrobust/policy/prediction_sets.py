"""Split-conformal prediction sets, by the least ambiguous set-valued classifier (Sadinle et al. 2019)."""

import math
from fractions import Fraction

import numpy as np
from scipy import special

from tfrobust.policy.thresholds import get_rounding_tolerance


def _get_quantile_rank(image_count: int, coverage: float) -> int:
    return math.ceil((image_count + 1) * Fraction(str(coverage)))  # In floating point, 100 × 0.07 exceeds 7.


def get_min_calibration_count(coverage: float) -> int:
    """Returns the smallest number n of calibration images with ⌈(n+1)·`coverage`⌉ ≤ n.

    >>> get_min_calibration_count(0.95)
    19
    """
    return math.ceil(1 / (1 - Fraction(str(coverage)))) - 1


def fit_min_probability(label_probabilities: np.ndarray, coverage: float) -> float:
    """Returns the probability threshold at which a class enters the prediction set.

    It is the ⌈(n+1)·`coverage`⌉-th largest of `label_probabilities` `[N]`, which n calibration images assign to their
    labels. A new image's set then contains its label with probability at least `coverage`, marginally over
    calibration sets (Sadinle et al. 2019).

    >>> fit_min_probability(np.arange(1, 10) / 10, 0.8)
    0.2
    """
    return float(np.sort(label_probabilities)[-_get_quantile_rank(len(label_probabilities), coverage)])


def fit_min_log_probability(label_log_probabilities: np.ndarray, coverage: float) -> float:
    """Returns the threshold for `label_log_probabilities` `[N]`, which stay distinct where probabilities underflow.

    It is lowered by a tolerance, so that rounding does not exclude inputs that tie with it, as in a quantized model.

    >>> round(fit_min_log_probability(-100.0 * np.arange(1, 10), 0.8), 1)
    -800.0
    """
    threshold = fit_min_probability(label_log_probabilities, coverage)
    return threshold - get_rounding_tolerance(threshold)


def fit_class_min_log_probabilities(log_probabilities: np.ndarray, labels: np.ndarray, coverage: float) -> np.ndarray:
    """Returns a threshold `[K]` for each class, for `log_probabilities` `[N,K]` and `labels` `[N]`.

    A class with at least `get_min_calibration_count` images gets its own quantile, and so its own `coverage`
    (Sadinle et al. 2019). No threshold exceeds the quantile of all images, which the other classes get, so the overall
    coverage and `compute_coverage_bound` hold too.
    """
    label_log_probabilities = log_probabilities[np.arange(len(labels)), labels]
    pooled_threshold = fit_min_log_probability(label_log_probabilities, coverage)
    thresholds = np.full(log_probabilities.shape[1], pooled_threshold)
    for label in np.flatnonzero(np.bincount(labels) >= get_min_calibration_count(coverage)):
        class_threshold = fit_min_log_probability(label_log_probabilities[labels == label], coverage)
        thresholds[label] = min(class_threshold, pooled_threshold)
    return thresholds


def compute_coverage_bound(image_count: int, coverage: float, alpha: float) -> float:
    """Returns the lower 1 − `alpha` confidence bound on the coverage of sets calibrated on `image_count` images.

    Given n calibration images, the coverage follows Beta(k, n + 1 − k), where k = ⌈(n+1)·`coverage`⌉ (Vovk 2012).

    >>> round(compute_coverage_bound(1000, 0.9, 0.05), 3)
    0.884
    """
    rank = _get_quantile_rank(image_count, coverage)
    return float(special.betaincinv(rank, image_count + 1 - rank, alpha))
