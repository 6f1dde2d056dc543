"""Two-sample tests for drift between unlabeled inputs and the held-out images of an export.

Confidence, distance, the predicted classes and the acceptance rate are each compared with the export's reference, after
Rabanser et al. (2019), "Failing Loudly". Each test statistic is a distance in [0, 1] between two distributions.
Replacing a fraction s of the inputs arbitrarily changes each distance by at most s, so all tests share one tolerance.
A class rarer than that tolerance could disappear unnoticed, so each class's frequency is also tested as a ratio.
"""

import math
from typing import NamedTuple, TypedDict

import numpy as np
from scipy import special

_PERMUTATION_COUNT = 1999
_MAX_COUNTS_PER_CHUNK = 2**20
_MAX_CUT_COUNT = 200
_MIN_GROUP_SIZE = 10
_DECIMALS = 5  # Later decimals of a score vary with the machine and the batch size.


class Distribution(TypedDict):
    """The cumulative counts of a score: `at_most[i]` images had a score of at most `cuts[i]`."""

    cuts: list[float]
    at_most: list[int]


class DriftReference(TypedDict):
    """The JSON summary of the held-out images that an export stores. It contains no value of any single image."""

    images: int
    accepted: int
    class_counts: list[int]
    confidence: Distribution
    distance: Distribution | None


def _round_and_sort(scores: np.ndarray) -> np.ndarray:
    return np.sort(np.round(np.asarray(scores, np.float64), _DECIMALS))


def _summarize_distribution(scores: np.ndarray) -> Distribution:
    """Returns the cumulative counts of `scores` at the means of groups, so that no cut is one image's score."""
    scores = _round_and_sort(scores)
    groups = np.array_split(scores, np.clip(len(scores) // _MIN_GROUP_SIZE, 1, _MAX_CUT_COUNT))
    values, counts = np.unique(scores, return_counts=True)
    ties = values[counts >= max(_MIN_GROUP_SIZE, len(scores) / _MAX_CUT_COUNT)]  # These get a cut on both sides.
    cuts = [*map(np.mean, groups), *ties, *(ties - 10.0**-_DECIMALS), np.ceil(scores[-1])]
    rounded_cuts = np.unique(np.round(cuts, _DECIMALS))
    return {"cuts": rounded_cuts.tolist(), "at_most": np.searchsorted(scores, rounded_cuts, side="right").tolist()}


def build_drift_reference(
    confidence: np.ndarray, distance: np.ndarray | None, predicted: np.ndarray, accepted: np.ndarray
) -> DriftReference:
    """Summarizes an export's outputs on held-out images, as the reference that `monitor` compares new inputs with.

    Each score is stored as its empirical distribution function at the means of up to 200 groups of at least 10
    consecutive scores. Storing an image's own score would allow membership inference.

    Args:
        confidence: The served confidences `[N]` of distinct images that were used neither for training nor for the
            centroids.
        distance: The distances `[N]`, or None for an export without a distance test.
        predicted: The predicted class indices `[N]`.
        accepted: Whether each prediction was accepted `[N]`.

    Examples:
        >>> confidence = np.array([0.9, 0.6, 0.9])
        >>> reference = build_drift_reference(confidence, None, np.array([0, 2, 2]), confidence > 0.7)
        >>> reference["class_counts"], reference["accepted"], reference["confidence"]["at_most"]
        ([1, 0, 2], 2, [1, 3])
    """
    return {
        "images": len(confidence),
        "accepted": int(np.sum(accepted)),
        "class_counts": np.bincount(predicted).tolist(),
        "confidence": _summarize_distribution(confidence),
        "distance": _summarize_distribution(distance) if distance is not None and np.any(distance) else None,
    }


class DriftTest(NamedTuple):
    """The `distance` between the distributions of two samples, and the `limit` above which it counts as drift."""

    distance: float
    limit: float

    @property
    def shifted(self) -> bool:
        """Whether the distance exceeds the limit."""
        return self.distance > self.limit


def compute_drift_limit(critical_value: float, new_count: int, reference_count: int, tolerance: float) -> float:
    """Computes the distance above which drift is both significant and relevant: max(q, δ + q·√(n / (n + m))).

    q is proportional to √(1/n + 1/m), so q·√(n / (n + m)) is the sampling error of the reference alone, which does not
    decrease with n.

    Args:
        critical_value: q, the critical distance under the null hypothesis of equal distributions.
        new_count: n, the number of new images.
        reference_count: m, the number of reference images.
        tolerance: δ, the largest true distance that is not reported as drift.

    Examples:
        >>> [round(compute_drift_limit(q, 100, 300, tolerance=0.05), 3) for q in (0.2, 0.02)]
        [0.2, 0.06]
    """
    return max(critical_value, tolerance + critical_value * math.sqrt(new_count / (new_count + reference_count)))


def compute_ecdf(scores: np.ndarray, cuts: list[float]) -> np.ndarray:
    """Computes the empirical distribution function of `scores` `[N]` at `cuts`, rounded as in the reference.

    Examples:
        >>> compute_ecdf(np.array([0.1, 0.2, 0.2, 0.9]), [0.0, 0.2]).tolist()
        [0.0, 0.75]
    """
    return np.searchsorted(_round_and_sort(scores), cuts, side="right") / len(scores)


def compare_score_distributions(
    reference: Distribution, scores: np.ndarray, alpha: float, tolerance: float
) -> DriftTest:
    """Runs the two-sample Kolmogorov-Smirnov test (Smirnov 1939) of `scores` `[N]` against `reference`.

    The distance is max |F(t) − G(t)| over the stored cuts, which underestimates the maximum over all t by at most the
    fraction of scores between two cuts. The critical value is K⁻¹(`alpha`)·√(1/n + 1/m), where K is the survival
    function of the Kolmogorov distribution. See `compute_drift_limit` for `tolerance`.

    Examples:
        >>> reference = build_drift_reference(np.linspace(0, 1, 1001), None, np.zeros(1001, int), np.ones(1001))
        >>> test = compare_score_distributions(reference["confidence"], np.linspace(0, 0.8, 500), 0.05, tolerance=0)
        >>> round(test.distance, 2), round(test.limit, 3), test.shifted
        (0.2, 0.074, True)
    """
    new_count = len(scores)
    reference_count = reference["at_most"][-1]
    distance = np.abs(compute_ecdf(scores, reference["cuts"]) - np.divide(reference["at_most"], reference_count)).max()
    critical_value = float(special.kolmogi(alpha)) * math.sqrt(1 / new_count + 1 / reference_count)
    return DriftTest(float(distance), compute_drift_limit(critical_value, new_count, reference_count, tolerance))


def compare_class_distributions(
    reference_counts: np.ndarray, counts: np.ndarray, alpha: float, tolerance: float
) -> DriftTest:
    """Runs a permutation test (Fisher 1935) of the class `counts` `[K]` against `reference_counts` `[K]`.

    The distance is the total variation ½·Σ|p − q| between the class frequencies. Unlike the χ² test, the permutation
    test keeps its level `alpha` for classes of one or two images. See `compute_drift_limit` for `tolerance`.

    Examples:
        >>> test = compare_class_distributions(np.array([500, 500]), np.array([70, 30]), alpha=0.05, tolerance=0)
        >>> round(test.distance, 2), test.shifted
        (0.2, True)
    """
    new_count = int(counts.sum())
    reference_count = int(reference_counts.sum())
    pooled_counts = reference_counts + counts

    def compute_total_variation(new_counts: np.ndarray) -> np.ndarray:
        return np.abs(new_counts / new_count - (pooled_counts - new_counts) / reference_count).sum(axis=-1) / 2

    rng = np.random.default_rng(0)
    chunk_count = 1 + _PERMUTATION_COUNT * len(pooled_counts) // _MAX_COUNTS_PER_CHUNK
    chunks = np.array_split(np.arange(_PERMUTATION_COUNT), chunk_count)
    permuted_counts = (rng.multivariate_hypergeometric(pooled_counts, new_count, len(chunk)) for chunk in chunks)
    null_distances = np.sort(np.concatenate(list(map(compute_total_variation, permuted_counts)))).tolist()
    # Equal distances may differ in their last bits.
    critical_value = null_distances[-int(alpha * (_PERMUTATION_COUNT + 1))] + 1e-12
    limit = compute_drift_limit(critical_value, new_count, reference_count, tolerance)
    return DriftTest(float(compute_total_variation(counts)), limit)


def compute_frequency_change_bounds(
    reference_counts: np.ndarray, reference_size: int, counts: np.ndarray, sample_size: int, alpha: float
) -> np.ndarray:
    """Computes a lower confidence bound `[K]` on the factor by which each class's frequency has risen or fallen.

    Let a class have r of m reference images and c of n new images, and let its frequency have changed by the ratio ρ.
    For a rare class, c given r + c is binomial with the odds ρ·n/m, as in the exact test of two Poisson rates. So
    exact bounds on those odds are bounds on ρ, and conservative ones for a frequent class. The result is
    max(1, ρ_low, 1/ρ_high).

    Args:
        reference_counts: r for each class `[K]`.
        reference_size: m.
        counts: c for each class `[K]`.
        sample_size: n.
        alpha: The probability that any bound is too high. It is divided among the 2·K one-sided bounds.

    Examples:
        >>> compute_frequency_change_bounds(np.array([1900, 100]), 2000, np.array([500, 0]), 500, 0.01).round(1)
        array([1., 4.])
    """

    def compute_min_odds(event_counts: np.ndarray, other_counts: np.ndarray) -> np.ndarray:
        low = special.betaincinv(np.maximum(event_counts, 1), other_counts + 1, alpha / (2 * len(counts)))
        return np.where(event_counts > 0, low / (1 - low), 0)

    increase = compute_min_odds(counts, reference_counts) * reference_size / sample_size
    decrease = compute_min_odds(reference_counts, counts) * sample_size / reference_size
    return np.maximum(np.maximum(increase, decrease), 1)


def compute_acceptance_drop(
    reference_counts: tuple[int, int], counts: tuple[int, int], alpha: float, tolerance: float
) -> DriftTest:
    """Runs Fisher's exact one-sided test of whether the acceptance rate has decreased.

    The distance is the decrease, or 0 for an increase. If both samples have the same rate, the number of accepted new
    inputs is hypergeometric given the total, and the critical value is the decrease at its `alpha` quantile.

    Args:
        reference_counts: The number of accepted held-out images, and the number of all held-out images.
        counts: The same for the new inputs.
        alpha: The significance level.
        tolerance: See `compute_drift_limit`.

    Examples:
        >>> test = compute_acceptance_drop((950, 1000), (425, 500), alpha=0.05, tolerance=0)
        >>> round(test.distance, 2), test.shifted
        (0.1, True)
    """
    from scipy import stats  # It is slow to import, and `export` does not need it.

    reference_accepted, reference_count = reference_counts
    accepted, count = counts
    total_accepted = reference_accepted + accepted

    def compute_drop(new_accepted: int) -> float:
        return max((total_accepted - new_accepted) / reference_count - new_accepted / count, 0.0)

    support = np.arange(max(total_accepted - reference_count, 0), min(total_accepted, count) + 1)
    cumulative = np.exp(stats.hypergeom.logpmf(support, reference_count + count, total_accepted, count)).cumsum()
    critical_value = compute_drop(int(support[np.searchsorted(cumulative, alpha, side="right")]))
    return DriftTest(compute_drop(accepted), compute_drift_limit(critical_value, count, reference_count, tolerance))


def compute_binomial_bounds(event_count: int, sample_size: int, alpha: float) -> tuple[float, float]:
    """Computes Clopper and Pearson's (1934) exact one-sided bounds on a rate, each at the significance level `alpha`.

    With `event_count` = k and `sample_size` = n, they are the α quantile of Beta(k, n − k + 1) and the 1 − α quantile
    of Beta(k + 1, n − k).

    Examples:
        >>> [round(bound, 4) for bound in compute_binomial_bounds(0, 299, 0.05)]
        [0.0, 0.01]
    """
    other_count = sample_size - event_count
    low = special.betaincinv(event_count, other_count + 1, alpha) if event_count else 0.0
    high = special.betaincinv(event_count + 1, other_count, 1 - alpha) if other_count > 0 else 1.0
    return float(low), float(high)
