"""Nakajima's neuron coverage and his index σ/μ, from "Robustness Checking of Neural Networks Software"."""

import functools

import numpy as np

from tfrobust.core.model import ModelInfo
from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats import intervals

# From this μ upward, the maximum coverage of 1 limits σ, so σ/μ says little about the model.
SATURATED_COVERAGE = 0.9


def get_coverage_skip_reason(info: ModelInfo, threshold: float) -> str | None:
    """Returns why the model of `info` has no neuron coverage at the activation `threshold`, or None if it has."""
    if info.features is None:
        return info.no_features_reason or "the model provides no activations"
    if info.features.always_positive and threshold <= 0:
        return (
            f"the activations of layer {info.features.name} always exceed --threshold={threshold:g}, so σ/μ is "
            "meaningless; pass a higher --threshold"
        )
    return None


def compute_coverage(activations: np.ndarray, threshold: float = 0.0) -> np.ndarray:
    """Computes each image's fraction `[N]` of `activations` `[N,D]` that are strictly above `threshold`.

    Examples:
        >>> compute_coverage(np.array([[1, 0, 0, 0], [1, 2, 3, 0]]))
        array([0.25, 0.75])
    """
    return np.count_nonzero(activations > threshold, axis=1) / activations.shape[1]


def compute_coverage_statistics(coverages: np.ndarray) -> tuple[float, float]:
    """Computes the mean μ and the standard deviation σ (with the divisor N) of `coverages` `[N]`.

    The paper calls σ a variance but σ/μ a relative error, which only the standard deviation gives.

    Examples:
        >>> compute_coverage_statistics(np.array([0.25, 0.75]))
        (0.5, 0.25)
    """
    return float(coverages.mean()), float(coverages.std())


def get_index_skip_reason(coverages: np.ndarray) -> str | None:
    """Returns why σ/μ of `coverages` `[N]` is undefined, or None if it is defined."""
    mean = coverages.mean()
    if mean == 0:
        return "no neuron of the penultimate layer is ever active"
    if mean == 1:
        return "every neuron of the penultimate layer is always active"
    return "a standard deviation needs at least 2 images" if len(coverages) < 2 else None


def compute_index_influences(coverages: np.ndarray, power: int) -> tuple[float, np.ndarray]:
    """Computes σ^`power` / μ of `coverages` `[N]`, and its influence values `[N]` by the delta method."""
    mean = float(coverages.mean())
    variance = float(coverages.var())
    if not variance:
        return 0.0, np.zeros(len(coverages))
    value = variance ** (power / 2) / mean
    deviations = coverages - mean
    return value, value * (power * (deviations**2 / variance - 1) / 2 - deviations / mean)


def estimate_coverage_index(coverages: np.ndarray, power: int = 1) -> Estimate | None:
    """Estimates σ^`power` / μ of `coverages` `[N]`, with a delta-method interval on the log scale.

    Returns:
        The estimate, or None if `get_index_skip_reason` gives a reason.

    Examples:
        >>> round(estimate_coverage_index(np.array([0.25, 0.5, 0.75, 1.0])).value, 7)
        0.4472136
    """
    if get_index_skip_reason(coverages):
        return None
    value, influences = compute_index_influences(coverages, power)
    factor = np.exp(intervals.compute_t_half_width(influences / value)) if value else 1.0
    return Estimate(value, value / factor, value * factor)


def _make_index_estimator(power: int) -> Estimator:
    return Estimator(
        interval_fn=functools.partial(estimate_coverage_index, power=power),
        influence_fn=functools.partial(compute_index_influences, power=power),
    )


COEFFICIENT_OF_VARIATION = _make_index_estimator(power=1)
INDEX_OF_DISPERSION = _make_index_estimator(power=2)
