"""Fits the confidence and distance thresholds that satisfy a `Guarantee` on calibration scores."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tfrobust.core.class_values import ClassValues
from tfrobust.core.policy import UNREACHABLE_THRESHOLD, Policy
from tfrobust.core.results import concatenate_tables
from tfrobust.policy.scores import DecisionScores
from tfrobust.policy.thresholds import (
    ALPHA,
    get_max_failure_count,
    get_min_accepted_count,
    propose_thresholds,
    select_threshold,
)

FITTING_FRACTION = 0.2
_ROUNDING_TOLERANCE = 1e-5  # Exceeds the difference between two runtimes in a confidence or a distance.
_DISTANCE_CANDIDATE_COUNT = 32
_MIN_DISTANCE_QUANTILE = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Guarantee:
    """Risk bounds that must hold simultaneously with probability 1 − `alpha`.

    Attributes:
        max_error: Bound on the error rate among accepted inputs, or None.
        per_class: Whether `max_error` applies within each predicted class instead of overall.
        max_unknown_accepted: Bound on the acceptance rate of each out-of-distribution (OOD) set, or None.
        max_miss_rate: Bound on the miss rate of each named class, or None. The `DecisionRule` enforces it.
        known_share: Fraction of in-distribution images within the distance threshold, unless
            `max_unknown_accepted` needs a stricter one.
        alpha: The significance level.
    """

    max_error: float | None
    per_class: bool = False
    max_unknown_accepted: float | None = None
    max_miss_rate: ClassValues | None = None
    known_share: float = 0.99
    alpha: float = ALPHA

    @property
    def alpha_per_guarantee(self) -> float:
        """The significance level of the error bound, the OOD bound and each miss rate (Bonferroni correction)."""
        bound_count = (self.max_error is not None) + (self.max_unknown_accepted is not None)
        bound_count += len(self.max_miss_rate.items) if self.max_miss_rate else 0
        return self.alpha / max(bound_count, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class CalibrationScores:
    """One model's scores on the calibration images.

    Attributes:
        fitting: The split that proposes candidate thresholds.
        testing: The disjoint split that tests the candidates.
        class_count: Number of classes that the model predicts.
        ood_sets: Scores of each OOD set, in random order.
        has_distance: Whether the model has centroids, so that a distance threshold applies.
    """

    fitting: DecisionScores
    testing: DecisionScores
    class_count: int
    ood_sets: Sequence[DecisionScores] = ()
    has_distance: bool = True

    @property
    def in_distribution(self) -> DecisionScores:
        """The fitting and testing splits, concatenated."""
        return DecisionScores(**concatenate_tables([vars(self.fitting), vars(self.testing)]))


def _find_confidence_cutoff(ood_scores: DecisionScores, max_distance: float, max_accepted_count: int) -> float:
    """Returns the confidence that a threshold must exceed to accept at most `max_accepted_count` of `ood_scores`."""
    confidences = np.sort(ood_scores.confidence[~ood_scores.is_abstention & (ood_scores.distance <= max_distance)])[
        ::-1
    ]
    return float(confidences[max_accepted_count]) if max_accepted_count < len(confidences) else -math.inf


def _propose_max_distances(scores: CalibrationScores, max_quantile: float) -> np.ndarray:
    """Returns candidate distance thresholds, descending from the `max_quantile` of the fitting split's distances."""
    if not scores.has_distance:
        return np.array([math.inf])
    quantiles = np.linspace(max_quantile, _MIN_DISTANCE_QUANTILE, _DISTANCE_CANDIDATE_COUNT)
    return np.nanquantile(scores.fitting.distance, quantiles, method="higher").astype(np.float64) + _ROUNDING_TOLERANCE


def _fit_ood_thresholds(guarantee: Guarantee, scores: CalibrationScores) -> tuple[float, float]:
    """Returns the distance threshold, and the lowest confidence threshold that satisfies the OOD bound with it.

    A fifth of each OOD set selects the distance threshold that accepts the most in-distribution images. The remainder
    gives the confidence threshold, as a tolerance limit (see `get_max_failure_count`).
    """
    candidates = _propose_max_distances(scores, guarantee.known_share)
    max_rate = guarantee.max_unknown_accepted
    if max_rate is None:
        return float(candidates[0]), 0.0
    min_count = get_min_accepted_count(max_rate, guarantee.alpha_per_guarantee)
    if any(len(ood_set) < min_count for ood_set in scores.ood_sets):
        return float(candidates[0]), UNREACHABLE_THRESHOLD
    fitting_sets = []
    testing_sets = []
    for ood_set in scores.ood_sets:
        fitting_count = (
            min(int(len(ood_set) * FITTING_FRACTION), len(ood_set) - min_count) if scores.has_distance else 0
        )
        testing_count = len(ood_set) - fitting_count
        max_accepted_count = get_max_failure_count(testing_count, max_rate, guarantee.alpha_per_guarantee)
        fitting_sets.append((ood_set.take(slice(fitting_count)), max_accepted_count * fitting_count // testing_count))
        testing_sets.append((ood_set.take(slice(fitting_count, None)), max_accepted_count))
    ranked = scores.fitting.take(np.argsort(-scores.fitting.confidence))
    ranked = ranked.take(~ranked.is_abstention)

    def count_accepted(max_distance: float) -> int:
        cutoff = max(_find_confidence_cutoff(ood_set, max_distance, count) for ood_set, count in fitting_sets)
        is_error = ~ranked.is_correct[(ranked.distance <= max_distance) & (ranked.confidence > cutoff)]
        counts = np.arange(1, len(is_error) + 1)
        return int(counts[is_error.cumsum() <= (guarantee.max_error or 1) * counts].max(initial=0))

    max_distance = float(max(candidates, key=count_accepted))
    cutoff = max(_find_confidence_cutoff(ood_set, max_distance, count) for ood_set, count in testing_sets)
    return max_distance, max(0.0, cutoff + _ROUNDING_TOLERANCE)


def _fit_confidence_threshold(
    fitting: DecisionScores, testing: DecisionScores, min_threshold: float, max_error: float, alpha: float
) -> float:
    """Returns the lowest threshold of at least `min_threshold` that bounds the error, or `UNREACHABLE_THRESHOLD`."""
    candidates = np.maximum(propose_thresholds(fitting.confidence), np.float32(min_threshold))
    # Overridden labels are mostly errors, so a sequence of tests that started among them would fail.
    eligible_count = int(np.count_nonzero(~testing.is_overridden))
    threshold = select_threshold(testing.confidence, testing.is_correct, candidates, max_error, alpha, eligible_count)
    return UNREACHABLE_THRESHOLD if threshold is None else threshold


def _fit_class_thresholds(
    guarantee: Guarantee, scores: CalibrationScores, testing: DecisionScores, min_threshold: float
) -> np.ndarray:
    """Returns a confidence threshold `[K]` for each predicted class.

    The significance level is divided equally among the classes (Bonferroni correction). A class that is predicted too
    rarely in `testing` to pass even with no errors takes none of it, and gets `UNREACHABLE_THRESHOLD`.
    """
    assert guarantee.max_error is not None
    prediction_counts = np.bincount(testing.y_pred, minlength=scores.class_count)
    labels_by_frequency = np.argsort(-prediction_counts, kind="stable")
    min_counts = [
        get_min_accepted_count(guarantee.max_error, guarantee.alpha_per_guarantee / test_count)
        for test_count in range(1, len(prediction_counts) + 1)
    ]
    testable_labels = labels_by_frequency[prediction_counts[labels_by_frequency] >= min_counts]
    thresholds = np.full(len(prediction_counts), UNREACHABLE_THRESHOLD, np.float32)
    for label in testable_labels:
        thresholds[label] = _fit_confidence_threshold(
            scores.fitting.take(scores.fitting.y_pred == label),
            testing.take(testing.y_pred == label),
            min_threshold,
            guarantee.max_error,
            guarantee.alpha_per_guarantee / len(testable_labels),
        )
    return thresholds


def fit_thresholds(guarantee: Guarantee, scores: CalibrationScores) -> Policy | None:
    """Returns a policy whose `min_confidence` and `max_distance` satisfy `guarantee`, or None if it is infeasible."""
    max_distance, min_threshold = _fit_ood_thresholds(guarantee, scores)
    ood_policy = Policy(min_confidence=min_threshold, max_distance=max_distance)
    testing = scores.testing.take(scores.testing.is_accepted_by(ood_policy))
    thresholds: float | np.ndarray
    if guarantee.max_error is None:
        thresholds = min_threshold
    elif guarantee.per_class:
        thresholds = _fit_class_thresholds(guarantee, scores, testing, min_threshold)
    else:
        thresholds = _fit_confidence_threshold(
            scores.fitting, testing, min_threshold, guarantee.max_error, guarantee.alpha_per_guarantee
        )
    policy = Policy(min_confidence=thresholds, max_distance=max_distance)
    return policy if testing.is_accepted_by(policy).any() else None
