"""Confidence thresholds with a risk bound, by Learn then Test (Angelopoulos et al. 2021).

The significance level `alpha` is the probability, over the draw of calibration images, that a bound does not hold.
"""

import math

import numpy as np
from scipy import special

ALPHA = 0.05
_CANDIDATE_COUNT = 200
_ROUNDING_TOLERANCE = 1e-5


def get_rounding_tolerance(score: float) -> float:
    """Returns a margin that exceeds the difference between two runtimes in `score`, a log probability or log odds."""
    return _ROUNDING_TOLERANCE * (1 + abs(score))


def get_min_accepted_count(max_error: float, alpha: float = ALPHA) -> int:
    """Returns ⌈ln `alpha` / ln(1 − `max_error`)⌉, the fewest accepted images that can bound the error by `max_error`.

    It is the smallest n at which an exact binomial test passes with no errors: (1 − `max_error`)ⁿ ≤ `alpha`.

    >>> get_min_accepted_count(0.01)
    299
    """
    return math.ceil(math.log(alpha) / math.log1p(-max_error))


def propose_thresholds(confidence: np.ndarray) -> np.ndarray:
    """Returns float32 candidate thresholds in descending order: about 200 quantiles of `confidence` `[N]`, then 0.

    Each lies midway between two observed confidences. Quantized models repeat their confidences exactly, and a
    threshold at such a value would let a rounding error decide for all of those inputs.

    >>> propose_thresholds(np.array([0.5, 0.75, 0.75, 1.0])).tolist()
    [0.875, 0.625, 0.0]
    """
    if not len(confidence):
        return np.zeros(1, np.float32)
    unique_values = np.unique(confidence).astype(np.float64)
    quantiles = np.quantile(confidence, np.linspace(0, 1, _CANDIDATE_COUNT + 1), method="lower")
    indices = np.searchsorted(unique_values, quantiles)
    midpoints = np.where(indices > 0, (unique_values[indices] + unique_values[indices - 1]) / 2, 0)
    return np.unique(midpoints.astype(np.float32))[::-1]


def get_sequence_starts(image_count: int, max_error: float, alpha: float) -> np.ndarray:
    """Returns the number of accepted images, out of `image_count`, at which each fixed sequence of tests starts.

    The first starts where one or two errors cannot stop it. Each later one starts at about three times as many images,
    where a constant error rate below `max_error` has more power. A small set has one sequence, with all of `alpha`.

    >>> get_sequence_starts(299, 0.01, 0.05).tolist()
    [299]
    >>> get_sequence_starts(40_000, 0.01, 0.05).tolist()
    [1196, 3577, 10699, 32000]
    """
    min_count = get_min_accepted_count(max_error, alpha)
    first_start = max(min_count, min(4 * min_count, 0.6 * image_count))
    last_start = max(min_count, 0.8 * image_count)
    return np.geomspace(first_start, last_start, 1 + round(math.log(last_start / first_start, 3))).round().astype(int)


def select_threshold(
    confidence: np.ndarray,
    correct: np.ndarray,
    candidates: np.ndarray,
    max_error: float,
    alpha: float = ALPHA,
    eligible_count: int | None = None,
) -> float | None:
    """Returns the lowest candidate whose accepted error is at most `max_error` with confidence 1 − `alpha`, or None.

    A candidate that accepts n images with e errors has the p-value P(Binomial(n, `max_error`) ≤ e). Candidates are
    tested in descending order. Each of `get_sequence_starts`, which depend on no label, adds an equal part of `alpha`.
    A test that passes carries its level over to the next, and one that fails spends it. This is the fallback
    procedure (Wiens 2003).

    Args:
        confidence: `[N]`.
        correct: Whether each prediction is correct, `[N]`.
        candidates: Thresholds to test. They must come from other images.
        max_error: Bound on the error rate among accepted images.
        alpha: The family-wise significance level.
        eligible_count: The number of images over which the starts are spread. Default: N.

    >>> select_threshold(np.linspace(0.5, 1, 299), np.ones(299, bool), np.array([0.0, 0.7]), 0.01)
    0.0
    """
    candidates = np.unique(candidates)[::-1]
    order = np.argsort(-confidence, kind="stable")
    accepted_counts = np.searchsorted(-confidence[order], -candidates, side="right")
    error_counts = np.append(0, np.cumsum(~correct[order]))[accepted_counts]
    p_values = special.bdtr(error_counts, np.maximum(accepted_counts, 1), max_error)
    starts = get_sequence_starts(eligible_count or len(confidence), max_error, alpha)
    started_counts = np.searchsorted(starts, accepted_counts, side="right")
    selected_threshold = None
    spent_count = 0
    for threshold, p_value, started_count in zip(candidates, p_values, started_counts, strict=True):
        if started_count > spent_count and p_value <= alpha * (started_count - spent_count) / len(starts):
            selected_threshold = float(threshold)
        else:
            spent_count = started_count
    return selected_threshold


def get_max_failure_count(image_count: int, max_rate: float, alpha: float) -> int:
    """Returns how many of `image_count` images may fail a threshold, to bound the failure rate by `max_rate`.

    A failure is an accepted out-of-distribution image, or a missed image of a class. The result is the largest k with
    P(Binomial(`image_count`, `max_rate`) ≤ k) ≤ `alpha`, or −1 if there is none. A threshold at the (k+1)-th most
    extreme score then satisfies the bound with confidence 1 − `alpha`. This is a one-sided distribution-free tolerance
    limit (Wilks 1941).

    >>> [get_max_failure_count(image_count, 0.05, 0.05) for image_count in (58, 59, 1000)]
    [-1, 0, 38]
    """
    return int(np.count_nonzero(special.bdtr(np.arange(image_count), image_count, max_rate) <= alpha)) - 1
