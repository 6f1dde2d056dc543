"""Chance-level accuracy, Cohen's κ, and the tests of whether predictions are better than chance."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from tfrobust.metrics.classification import compute_class_log_odds, count_by_class
from tfrobust.stats import intervals

# Untrained networks reach 20% on ten classes, a κ of 0.11, which any significance test distinguishes from chance.
_MIN_KAPPA = 0.15
# With many classes, this multiple of the chance level suffices, even where κ is below `_MIN_KAPPA`.
_MIN_CHANCE_MULTIPLE = 5
_SIGNIFICANCE_LEVEL = 0.05
# A test set is too small to decide if its one-sided 99% confidence bound does not exclude this κ.
_MODERATE_KAPPA = 0.5
_Z_99 = 2.326


def compute_chance_accuracy(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Computes the expected accuracy of `y_pred` `[N]` on a random permutation of `y_true`: Σ P(true = c)·P(pred = c).

    Examples:
        >>> compute_chance_accuracy(np.array([0, 0, 0, 1]), np.array([0, 0, 0, 0]))
        0.75
    """
    prediction_counts = np.bincount(y_pred, minlength=int(y_true.max()) + 1)
    return float(prediction_counts[y_true].sum() / len(y_true) ** 2)


def _correct_for_chance(score: float, chance_level: float) -> float:
    return (score - chance_level) / (1 - chance_level)


def compute_kappa(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    """Computes Cohen's (1960) κ = (accuracy − chance) / (1 − chance) of classes `[N]`, or 0 if `y_true` is constant.

    Examples:
        >>> compute_kappa(np.array([0, 0, 1, 1]), np.array([0, 0, 1, 0]))
        0.5
    """
    if not np.ptp(y_true):
        return 0.0
    return _correct_for_chance(float(np.mean(y_true == y_pred)), compute_chance_accuracy(y_true, y_pred))


def compute_binomial_p_value(success_count: float, sample_size: float, probability: float) -> float:
    """Computes P(Binomial(`sample_size`, `probability`) ≥ `success_count`). The counts may be fractional.

    Examples:
        >>> compute_binomial_p_value(3, 3, 0.5)
        0.125
    """
    if success_count <= 0:
        return 1.0
    return float(special.betainc(success_count, max(0.0, sample_size - success_count) + 1, probability))


def is_above_chance(y_true: np.ndarray, y_pred: np.ndarray, significance_level: float) -> bool:
    """Returns whether the accuracy of `y_pred` `[N]` exceeds chance in a one-sided binomial test. It is False if N = 0.

    Examples:
        >>> y_true = np.arange(20) % 2
        >>> is_above_chance(y_true, y_true, 0.001), is_above_chance(y_true[:4], y_true[:4], 0.001)
        (True, False)
    """
    if not len(y_true):
        return False
    correct_count = int(np.sum(y_true == y_pred))
    p_value = compute_binomial_p_value(correct_count, len(y_true), compute_chance_accuracy(y_true, y_pred))
    return p_value < significance_level


class _ChanceTest(NamedTuple):
    """Whether a score is significantly above chance, and whether its confidence bound reaches `_MODERATE_KAPPA`."""

    is_significant: bool
    may_be_moderate: bool


def _test_weighted_recall(
    weights: np.ndarray, recalls: np.ndarray, class_sizes: np.ndarray, prediction_rates: np.ndarray
) -> _ChanceTest:
    """Tests `weights @ recalls` against chance, where each class's recall equals its prediction rate."""
    score = float(weights @ recalls)
    chance_level = float(weights @ prediction_rates)
    variance = float(np.square(weights) @ (prediction_rates * (1 - prediction_rates) / class_sizes))
    min_score = min(chance_level + _MIN_KAPPA * (1 - chance_level), _MIN_CHANCE_MULTIPLE * chance_level)
    if score <= chance_level or variance <= 0 or score < min_score:
        return _ChanceTest(is_significant=False, may_be_moderate=False)
    effective_size = chance_level * (1 - chance_level) / variance
    p_value = compute_binomial_p_value(score * effective_size, effective_size, chance_level)
    _, upper_bound = intervals.compute_wilson_interval(score, 1 / float(np.square(weights) @ (1 / class_sizes)), _Z_99)
    return _ChanceTest(
        p_value <= _SIGNIFICANCE_LEVEL, _correct_for_chance(upper_bound, chance_level) >= _MODERATE_KAPPA
    )


def is_at_chance(y_true: np.ndarray, y_pred: np.ndarray, class_count: int) -> bool:
    """Returns whether `y_pred` `[N]` is not clearly better than a random permutation of itself.

    κ = (score − chance) / (1 − chance) is computed for accuracy and for balanced accuracy, which credits a detector of
    a rare class. The model is above chance if either κ reaches 0.15 and passes a one-sided binomial test at 5%. It is
    also above chance, without that test, if both reach 0.15 and the images are too few to exclude a κ of 0.5. If
    `y_true` is constant, the chance level is 1 / `class_count`.

    Examples:
        >>> y_true = (np.arange(1000) < 5).astype(int)
        >>> is_at_chance(y_true, np.zeros(1000, int), 2), is_at_chance(y_true, (np.arange(1000) < 60).astype(int), 2)
        (True, False)
    """
    correct_counts, class_sizes = count_by_class(y_true, y_true == y_pred, class_count)
    is_present = class_sizes > 0
    prediction_rates = (np.bincount(y_pred, minlength=len(class_sizes)) / len(y_true))[is_present]
    class_sizes = class_sizes[is_present]
    recalls = correct_counts[is_present] / class_sizes
    if len(class_sizes) == 1:
        prediction_rates = np.array([1 / class_count])
    tests = [
        _test_weighted_recall(weights, recalls, class_sizes, prediction_rates)
        for weights in (class_sizes / len(y_true), np.full(len(class_sizes), 1 / len(class_sizes)))
    ]
    return not (any(test.is_significant for test in tests) or all(test.may_be_moderate for test in tests))


def compute_macro_roc_auc(y_true: np.ndarray, log_probabilities: np.ndarray) -> float:
    """Computes the mean one-vs-rest ROC AUC of `log_probabilities` `[N,K]` over the 2 or more classes in `y_true`.

    Examples:
        >>> compute_macro_roc_auc(np.array([0, 0, 1]), np.log([[0.9, 0.1], [0.7, 0.3], [0.8, 0.2]]))
        0.5
    """
    aucs = []
    for class_index in np.unique(y_true).tolist():
        scores = compute_class_log_odds(log_probabilities, class_index)
        negatives = np.sort(scores[y_true != class_index])
        ranks = [np.searchsorted(negatives, scores[y_true == class_index], side) for side in ("left", "right")]
        aucs.append(np.mean(ranks) / len(negatives))
    return float(np.mean(aucs))


def is_roc_auc_at_chance(roc_auc: float, class_sizes: np.ndarray) -> bool:
    """Returns whether the macro `roc_auc` on classes of the positive `class_sizes` is not clearly above ½.

    The rule is that of `is_at_chance`, with Somers' D = 2·AUC − 1 for κ and the Mann-Whitney test for the binomial.

    Examples:
        >>> is_roc_auc_at_chance(0.55, np.array([9000, 1000])), is_roc_auc_at_chance(0.8, np.array([990, 10]))
        (True, False)
    """
    image_count = class_sizes.sum()
    null_variances = (image_count + 1) / (12.0 * class_sizes * (image_count - class_sizes))
    standard_error = 2 * math.sqrt(null_variances.mean() / (len(class_sizes) - 1))
    somers_d = 2 * roc_auc - 1
    is_significant = special.ndtr(-somers_d / standard_error) <= _SIGNIFICANCE_LEVEL
    may_be_moderate = somers_d + _Z_99 * standard_error >= _MODERATE_KAPPA
    return not (somers_d >= _MIN_KAPPA and (is_significant or may_be_moderate))
