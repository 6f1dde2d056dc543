"""Means of per-image values in [0, 1] that weight the classes: by their population frequencies, or equally.

If all weights are equal, each estimator gives exactly the results of `estimators.PROPORTION`.
"""

import math

import numpy as np
from scipy import special

from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats import intervals

# In a balanced mean, an image of a smaller class has the weight that it would have in a class of this size.
MIN_BALANCED_CLASS_SIZE = 10


def compute_sampling_weights(y_true: np.ndarray, population_counts: np.ndarray) -> np.ndarray:
    """Computes the weights `[N]` that undo the oversampling of classes in a stratified sample.

    A class is oversampled if it has more images than rounding its proportional share can explain. The other classes
    share one weight, so a proportional sample has the weight 1 everywhere.

    Args:
        y_true: The labels `[N]` of the sample.
        population_counts: The size `[K]` of each class in the data that was sampled.

    Examples:
        >>> compute_sampling_weights(np.repeat([0, 1], 5), np.array([90, 10]))[[0, -1]].tolist()
        [1.8, 0.2]
    """
    sample_counts = np.bincount(y_true, minlength=len(population_counts))
    expected_counts = population_counts * len(y_true) / population_counts.sum()
    is_oversampled = np.zeros(len(sample_counts), bool)
    shared_weight = 1.0
    # Each oversampled class lowers the share that remains for the others.
    while (is_added := ~is_oversampled & (sample_counts > np.ceil(expected_counts / shared_weight) + 1)).any():
        is_oversampled |= is_added
        shared_weight = expected_counts[~is_oversampled].sum() / sample_counts[~is_oversampled].sum()
    return np.where(is_oversampled[y_true], expected_counts[y_true] / sample_counts[y_true], shared_weight)


def _is_uniform(weights: np.ndarray) -> bool:
    return not np.ptp(weights)


def _get_max_relative_weight(weights: np.ndarray) -> float:
    """Returns the largest of `weights` divided by their mean, or 0 if all are equal."""
    return 0.0 if _is_uniform(weights) else float(weights.max() / weights.mean())


def _compute_weighted_influences(values: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    values = values.astype(np.float64)
    if _is_uniform(weights):
        return float(values.mean()), values
    mean = float(np.average(values, weights=weights))
    return mean, (values - mean) * weights / weights.mean()


def estimate_weighted_proportion(values: np.ndarray, weights: np.ndarray) -> Estimate:
    """Estimates the mean p of `values` `[N]` with `weights` `[N]`, with Wilson's interval at the effective size.

    That size is p(1−p)/variance, where the variance allows for two more outliers of the largest weight. It is at least
    Kish's.

    Examples:
        >>> estimate_weighted_proportion(np.array([1, 0]), np.array([3, 1])).value
        0.75
    """
    if _is_uniform(weights):
        return intervals.estimate_proportion(values)
    mean, influences = _compute_weighted_influences(values, weights)
    variance = (np.square(influences).sum() + 2 * _get_max_relative_weight(weights) ** 2) / len(values) ** 2
    effective_size = max(intervals.compute_kish_size(weights), mean * (1 - mean) / variance)
    return Estimate(mean, *intervals.compute_wilson_interval(mean, effective_size))


def _compute_balanced_weights(y_true: np.ndarray) -> np.ndarray:
    return 1 / np.maximum(np.bincount(y_true), MIN_BALANCED_CLASS_SIZE)[y_true]


def _compute_balanced_influences(values: np.ndarray, y_true: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the balanced mean, and influence values that are centered on each class's mean unless it is small."""
    weights = _compute_balanced_weights(y_true)
    mean, influences = _compute_weighted_influences(values, weights)
    if _is_uniform(weights):
        return mean, influences
    class_sizes = np.bincount(y_true)[y_true]
    class_means = np.bincount(y_true, influences)[y_true] / class_sizes
    return mean, influences - np.where(class_sizes >= MIN_BALANCED_CLASS_SIZE, class_means, 0)


def estimate_balanced_mean(values: np.ndarray, y_true: np.ndarray) -> Estimate:
    """Estimates the mean over the classes of `y_true` `[N]` of each class's mean of `values` `[N]`.

    A class of n < 10 images has n/10 of the weight of the others, so that one stray image decides no ranking. The
    interval is Student's after Agresti and Coull's (1998) adjustment: z²/2 pseudo observations of 0 and of 1 are
    divided among the classes in proportion to their sums of squared weights.

    Examples:
        >>> y_true = np.repeat([0, 1], [90, 10])
        >>> np.round(estimate_balanced_mean(np.arange(100) < 95, y_true), 2).tolist()
        [0.75, 0.61, 0.89]
    """
    weights = _compute_balanced_weights(y_true)
    if _is_uniform(weights):
        return intervals.estimate_proportion(values)
    values = values.astype(np.float64)
    weights /= weights.sum()
    # Small classes have no usable variance of their own, so they form one stratum.
    is_small = np.bincount(y_true)[y_true] < MIN_BALANCED_CLASS_SIZE
    _, strata, sizes = np.unique(np.where(is_small, -1, y_true), return_inverse=True, return_counts=True)
    stratum_weights = np.bincount(strata, weights)
    pseudo_counts = intervals.Z_95**2 / 2 * (stratum_weights**2 / sizes) / np.square(weights).sum()
    adjusted_sizes = sizes + 2 * pseudo_counts
    means = (np.bincount(strata, values) + pseudo_counts) / adjusted_sizes
    variances = (np.bincount(strata, values**2) + pseudo_counts) / adjusted_sizes - means**2
    standard_error = math.sqrt(stratum_weights**2 @ (variances / (adjusted_sizes - 1).clip(1)))
    half_width = float(special.stdtrit(intervals.compute_kish_size(weights), 0.975)) * standard_error
    center = float(stratum_weights @ means)
    value = _compute_balanced_influences(values, y_true)[0]
    return Estimate(value, max(0.0, min(value, center - half_width)), min(1.0, max(value, center + half_width)))


# The columns are the values and their weights.
WEIGHTED_PROPORTION = Estimator(
    interval_fn=estimate_weighted_proportion,
    influence_fn=_compute_weighted_influences,
    min_influence_fn=lambda _, weights: _get_max_relative_weight(weights),
    is_mean=True,
)
# The columns are the values and the labels.
BALANCED_MEAN = Estimator(
    interval_fn=estimate_balanced_mean,
    influence_fn=_compute_balanced_influences,
    min_influence_fn=lambda _, y_true: _get_max_relative_weight(_compute_balanced_weights(y_true)),
    is_mean=True,
)
