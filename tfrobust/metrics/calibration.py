"""Expected calibration error (Naeini et al. 2015), proper scoring rules, and temperature scaling (Guo et al. 2017)."""

import functools
import math

import numpy as np
from scipy import optimize, special

from tfrobust.core.heads import Head
from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats import intervals
from tfrobust.stats.estimators import make_mean_estimator

BIN_COUNT = 15
TEMPERATURE_BOUNDS = (0.05, 20.0)
_SIMULATION_COUNT = 2000
_MAX_BRIER_SCORE = 2


def _assign_bins(confidence: np.ndarray, bin_count: int = BIN_COUNT) -> np.ndarray:
    """Returns the bin index of each `confidence`. Bins are (low, high], and the first also contains 0."""
    return np.searchsorted(np.arange(1, bin_count) / bin_count, confidence, side="left")


def compute_ece(confidence: np.ndarray, is_correct: np.ndarray, bin_count: int = BIN_COUNT) -> float:
    """Computes Σ (n_b/N)·|accuracy_b − confidence_b| of `confidence` and `is_correct` `[N]` over equal-width bins.

    Examples:
        >>> round(compute_ece(np.array([0.95, 1.0]), np.array([1, 0]), bin_count=10), 3)
        0.475
    """
    residual_sums = np.bincount(_assign_bins(confidence, bin_count), is_correct - confidence)
    return float(np.abs(residual_sums).sum() / len(confidence))


def compute_ece_floor(confidence: np.ndarray) -> float:
    """Computes the expected ECE of a perfectly calibrated model with this `confidence` `[N]`, which exceeds 0.

    The number of correct predictions in each bin is drawn from Binomial(n_b, confidence_b) (Bröcker and Smith 2007).

    Examples:
        >>> round(compute_ece_floor(np.full(100, 0.5)), 2)
        0.04
    """
    bin_indices = _assign_bins(confidence)
    bin_sizes = np.bincount(bin_indices)
    confidence_sums = np.bincount(bin_indices, confidence)[bin_sizes > 0]
    bin_sizes = bin_sizes[bin_sizes > 0]
    mean_confidences = np.clip(confidence_sums / bin_sizes, 0, 1)
    correct_counts = np.random.default_rng(0).binomial(bin_sizes, mean_confidences, (_SIMULATION_COUNT, len(bin_sizes)))
    return float(np.abs(correct_counts - confidence_sums).sum(axis=1).mean() / len(confidence))


def _compute_bin_gaps(confidence: np.ndarray, is_correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each bin's signed term of the ECE, and the larger of its empirical and calibrated standard errors."""
    bin_indices = _assign_bins(confidence)
    residuals = is_correct - confidence
    variances = np.maximum(
        np.bincount(bin_indices, np.square(residuals)), np.bincount(bin_indices, confidence * (1 - confidence))
    )
    return np.bincount(bin_indices, residuals) / len(confidence), np.sqrt(variances) / len(confidence)


def compute_ece_influences(confidence: np.ndarray, is_correct: np.ndarray) -> tuple[float, np.ndarray]:
    """Computes the ECE and its influence values `[N]`: (`is_correct` − `confidence`) times the sign of the bin's gap.

    Examples:
        >>> compute_ece_influences(np.array([0.75, 0.75]), np.array([1, 0]))
        (0.25, array([-0.25,  0.75]))
    """
    gaps, _ = _compute_bin_gaps(confidence, is_correct)
    signs = np.where(gaps < 0, -1, 1)
    return compute_ece(confidence, is_correct), signs[_assign_bins(confidence)] * (is_correct - confidence)


def compute_ece_bias(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Computes an upper bound on the bias that sampling noise adds to the ECE of `confidence` and `is_correct` `[N]`.

    The bound is Σ E|g_b + s_b·ξ| − g_b for a standard normal ξ, where s_b is the standard error of bin b and
    g_b = max(0, |gap_b| − 2·s_b).

    Examples:
        >>> round(compute_ece_bias(np.full(100, 0.5), np.arange(100) < 50), 2)
        0.04
    """
    gaps, standard_errors = _compute_bin_gaps(confidence, is_correct)
    gaps = gaps[standard_errors > 0]
    standard_errors = standard_errors[standard_errors > 0]
    z = np.maximum(np.abs(gaps) / standard_errors - 2, 0)
    return float(standard_errors @ (math.sqrt(2 / math.pi) * np.exp(-(z**2) / 2) - 2 * z * special.ndtr(-z)))


def estimate_ece(confidence: np.ndarray, is_correct: np.ndarray) -> Estimate:
    """Computes the ECE of `confidence` and `is_correct` `[N]`, with a confidence interval for the population ECE.

    Noise in any bin can only increase the expected ECE. The interval therefore extends downward by the 97.5th
    percentile of the sum of all bins' absolute noise, and upward by that of one signed sum.

    Examples:
        >>> estimate_ece(np.full(100, 0.5), np.arange(100) < 52).low
        0.0
    """
    value = compute_ece(confidence, is_correct)
    _, standard_errors = _compute_bin_gaps(confidence, is_correct)
    noise = np.random.default_rng(0).standard_normal((_SIMULATION_COUNT, len(standard_errors)))
    low = value - float(np.quantile(np.abs(noise) @ standard_errors, 0.975))
    high = value + intervals.Z_95 * float(np.linalg.norm(standard_errors)) + intervals.Z_95**2 / (2 * len(confidence))
    return Estimate(value, max(0.0, low), min(1.0, high))


def estimate_nll(nll: np.ndarray, confidence: np.ndarray) -> Estimate:
    """Estimates the mean of `nll` `[N]`, allowing for one unseen error at the 10th percentile of `confidence` `[N]`."""
    label_probability = max(1 - float(np.quantile(confidence, 0.1)), 1e-9)
    return intervals.estimate_mean_loss(nll, unseen_loss=-math.log(label_probability))


ECE = Estimator(interval_fn=estimate_ece, influence_fn=compute_ece_influences, bias_fn=compute_ece_bias)
NLL = make_mean_estimator(estimate_nll)
BRIER_SCORE = make_mean_estimator(
    functools.partial(intervals.estimate_mean_loss, unseen_loss=_MAX_BRIER_SCORE, max_value=_MAX_BRIER_SCORE)
)


def compute_reliability_curve(confidence: np.ndarray, is_correct: np.ndarray) -> dict[str, list[float]]:
    """Computes the mean of `confidence` `[N]`, the mean of `is_correct` `[N]` and the size of each non-empty bin.

    Examples:
        >>> compute_reliability_curve(np.array([0.75, 0.75]), np.array([1, 0]))
        {'confidence': [0.75], 'accuracy': [0.5], 'count': [2]}
    """
    bin_indices = _assign_bins(confidence)
    bin_sizes = np.bincount(bin_indices)
    is_used = bin_sizes > 0
    return {
        "confidence": (np.bincount(bin_indices, confidence)[is_used] / bin_sizes[is_used]).tolist(),
        "accuracy": (np.bincount(bin_indices, is_correct)[is_used] / bin_sizes[is_used]).tolist(),
        "count": bin_sizes[is_used].tolist(),
    }


def get_max_fit_count(logits_per_image: int) -> int:
    """Returns the maximum number of images to fit a temperature on: 2²¹ / `logits_per_image`, within [200, 20,000].

    Examples:
        >>> get_max_fit_count(1000)
        2097
    """
    return int(np.clip(2**21 // logits_per_image, 200, 20_000))


def fit_temperature(head: Head, logits: np.ndarray, y_true: np.ndarray) -> float:
    """Fits the temperature T within `TEMPERATURE_BOUNDS` that minimizes the negative log-likelihood of `head`.

    For a softmax head the objective is −Σ ln softmax(z/T)[y] (Guo et al. 2017).

    Args:
        head: A head with a `fit_loss`.
        logits: The logits z `[S,N,K]`.
        y_true: The labels y `[N]`.

    Examples:
        >>> from tfrobust.core.heads import HEADS
        >>> round(fit_temperature(HEADS["softmax"], np.array([[[2, 0]] * 4]), np.array([0, 0, 0, 1])), 4)
        1.8205
    """
    fit_loss = head.fit_loss
    assert fit_loss is not None
    z = np.asarray(logits, np.float64)
    one_hot = y_true[:, None] == np.arange(z.shape[-1])

    def compute_loss(log_temperature: float) -> float:
        losses = fit_loss(z / math.exp(log_temperature), one_hot, np)
        return float(np.mean(losses[0] if len(z) == 1 else -special.logsumexp(-losses, axis=0)))

    log_bounds = np.log(TEMPERATURE_BOUNDS)
    result = optimize.minimize_scalar(compute_loss, bounds=log_bounds, method="bounded", options={"xatol": 1e-7})
    if result.fun >= compute_loss(0.0):
        return 1.0
    for bound, log_bound in zip(TEMPERATURE_BOUNDS, log_bounds, strict=True):
        if compute_loss(log_bound) <= result.fun:
            return bound
    return math.exp(result.x)
