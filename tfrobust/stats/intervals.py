"""Confidence intervals for means, proportions and medians of per-image values. The level is 95% unless specified."""

import math

import numpy as np
from scipy import special

from tfrobust.core.results import Estimate

Z_95 = 1.959963984540054
# With fewer values, the sample variance is too noisy to increase the effective sample size.
MIN_COUNT_FOR_VARIANCE = 30
_MIN_COUNT_FOR_ORDER_STATISTICS = 6
_EXACT_TAIL = 0.035
# The half-width for one value of an unbounded mean: about the largest finite NLL in float32.
_UNBOUNDED_HALF_WIDTH = -math.log(1e-37)


def compute_wilson_interval(proportion: float, count: float, z: float = Z_95) -> tuple[float, float]:
    """Computes Wilson's (1927) score interval for a `proportion` p of `count` = n trials.

    The interval is (p + z²/2n ± z·√(p(1−p)/n + z²/4n²)) / (1 + z²/n). It has a nonzero width even if p is 0 or 1.

    Examples:
        >>> [round(bound, 4) for bound in compute_wilson_interval(1.0, 100)]
        [0.963, 1.0]
    """
    center = proportion + z**2 / (2 * count)
    half_width = z * math.sqrt(max(0.0, proportion * (1 - proportion)) / count + z**2 / (4 * count**2))
    denominator = 1 + z**2 / count
    return max(0.0, (center - half_width) / denominator), min(1.0, (center + half_width) / denominator)


def estimate_small_sample_proportion(proportion: float, count: float) -> Estimate:
    """Estimates a `proportion` of `count` trials, with an interval whose coverage is at least 93% for any `count`.

    Wilson's interval covers as little as 84% if few failures or successes are expected. It is therefore extended to
    contain the exact 93% interval (Clopper and Pearson 1934). `count` may be fractional.

    Examples:
        >>> np.round(estimate_small_sample_proportion(0.9, 10), 3).tolist()
        [0.9, 0.579, 0.996]
    """
    low, high = compute_wilson_interval(proportion, count)
    success_count = proportion * count
    failure_count = count - success_count
    exact_low = special.betaincinv(success_count, failure_count + 1, _EXACT_TAIL) if success_count > 0 else 0.0
    exact_high = special.betaincinv(success_count + 1, failure_count, 1 - _EXACT_TAIL) if failure_count > 0 else 1.0
    return Estimate(proportion, min(low, float(exact_low)), max(high, float(exact_high)))


def compute_kish_size(weights: np.ndarray) -> float:
    """Computes the effective size (Σw)²/Σw² of a sample with `weights` `[N]` (Kish 1965).

    Examples:
        >>> compute_kish_size(np.array([1, 1, 0]))
        2.0
    """
    return float(weights.sum() ** 2 / np.square(weights).sum())


def estimate_proportion(values: np.ndarray) -> Estimate:
    """Estimates the mean p of `values` `[N]` in [0, 1], with Wilson's interval at the effective sample size.

    That size is N·p(1−p)/variance (Kish 1965): N for binary values, and larger for fractional ones.

    Examples:
        >>> np.round(estimate_proportion(np.arange(100) < 90), 3).tolist()
        [0.9, 0.826, 0.945]
    """
    values = np.asarray(values, np.float64)
    proportion = float(values.mean())
    variance = float(values.var())
    is_variance_reliable = variance > 1e-12 and len(values) >= MIN_COUNT_FOR_VARIANCE
    effective_size = len(values) * (proportion * (1 - proportion) / variance if is_variance_reliable else 1)
    return Estimate(proportion, *compute_wilson_interval(proportion, effective_size))


def compute_t_half_width(values: np.ndarray) -> float:
    """Computes the half-width t(N−1)·s/√N of Student's (1908) interval for the mean of `values` `[N]`, for N ≥ 2.

    Examples:
        >>> round(compute_t_half_width(np.array([1, 2, 3])), 3)
        2.484
    """
    count = len(values)
    return float(special.stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(count))


def estimate_mean(values: np.ndarray, min_value: float = 0.0, max_value: float = math.inf) -> Estimate:
    """Estimates the mean of `values` `[N]` with Student's interval, clipped to [`min_value`, `max_value`].

    For N = 1 the interval is the whole range.

    Examples:
        >>> np.round(estimate_mean(np.array([1, 2, 3])), 3).tolist()
        [2.0, 0.0, 4.484]
    """
    values = np.asarray(values, np.float64)
    mean = float(values.mean())
    if len(values) > 1:
        half_width = compute_t_half_width(values)
    else:
        half_width = max_value - min_value if math.isfinite(max_value) else _UNBOUNDED_HALF_WIDTH
    return Estimate(mean, max(min_value, mean - half_width), min(max_value, mean + half_width))


def _compute_gamma_quantile(mean: float, variance: float, probability: float) -> float:
    if mean <= 0 or variance <= 0:
        return mean
    return float(special.gammaincinv(mean**2 / variance, probability) * variance / mean)


def compute_gamma_interval(value: float, variance: float, increment: float, max_value: float = math.inf) -> Estimate:
    """Computes Fay and Feuer's (1997) interval for a sum that rare events dominate, such as a loss with few errors.

    The lower bound is the 2.5% quantile of the gamma distribution with the mean `value` and the variance `variance`.
    The upper bound is the 97.5% quantile after one more event. For a count, this is the exact Poisson interval.

    Args:
        value: The observed sum.
        variance: Its estimated variance.
        increment: What one more event adds to the sum.
        max_value: The largest possible sum.

    Examples:
        >>> np.round(compute_gamma_interval(3.0, 3.0, increment=1.0), 3).tolist()
        [3.0, 0.619, 8.767]
    """
    low = _compute_gamma_quantile(value, variance, 0.025)
    high = _compute_gamma_quantile(value + increment, variance + increment**2, 0.975)
    return Estimate(value, min(value, low), min(max_value, max(value, high)))


def estimate_mean_loss(losses: np.ndarray, unseen_loss: float, max_value: float = math.inf) -> Estimate:
    """Estimates the mean of `losses` `[N]` in [0, `max_value`], with `compute_gamma_interval`.

    A small test set can miss the few errors that dominate a loss. The upper bound therefore allows for one more image
    whose loss is `unseen_loss`, or the largest of `losses` if that is greater.

    Examples:
        >>> round(estimate_mean_loss(np.zeros(100), unseen_loss=1.0).high, 4)
        0.0369
    """
    losses = np.asarray(losses, np.float64)
    count = len(losses)
    increment = max(unseen_loss, float(losses.max())) / count
    variance = float(losses.var(ddof=1)) / count if count > 1 else float(losses[0]) ** 2
    return compute_gamma_interval(float(losses.mean()), variance, increment, max_value)


def estimate_median(values: np.ndarray) -> Estimate:
    """Estimates the median of non-negative `values` `[N]`, with a distribution-free interval of order statistics.

    See Conover (1999), section 3.2. For N < 6 no such interval reaches 95%, so it is [0, max(values)·2^(6−N)].

    Examples:
        >>> estimate_median(np.arange(1, 11))
        Estimate(value=5.5, low=2.0, high=9.0)
    """
    from scipy import stats

    values = np.asarray(values, np.float64)
    median = float(np.median(values))
    missing_count = _MIN_COUNT_FOR_ORDER_STATISTICS - len(values)
    if missing_count > 0:
        return Estimate(median, 0.0, float(values.max()) * 2**missing_count)
    low, high = stats.quantile_test(values).confidence_interval()
    return Estimate(median, float(low), float(high))
