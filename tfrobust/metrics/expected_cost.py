"""The mean misclassification cost per image.

`costs` `[N]` are those of the predictions, `max_costs` `[N]` those of the worst prediction for each image, and
`weights` `[N]` undo any oversampling.
"""

import numpy as np

from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats import intervals


def _compute_influences(costs: np.ndarray, max_costs: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    mean = float(np.average(costs, weights=weights))
    return mean, (costs - mean) * weights / weights.mean()


def _compute_max_influence(costs: np.ndarray, max_costs: np.ndarray, weights: np.ndarray) -> float:
    return float((max_costs * weights).max() / weights.mean())


def estimate_expected_cost(costs: np.ndarray, max_costs: np.ndarray, weights: np.ndarray) -> Estimate:
    """Estimates the weighted mean of `costs`, with Fay and Feuer's (1997) interval.

    A few misses of a rare class can dominate the mean, and a sample may contain none. The upper bound therefore allows
    for one more error of the highest weighted cost.

    Examples:
        >>> round(estimate_expected_cost(np.zeros(100), np.full(100, 20.0), np.ones(100)).high, 3)
        0.738
    """
    mean, influences = _compute_influences(costs, max_costs, weights)
    variance = float(influences.var(ddof=1)) / len(costs) if len(costs) > 1 else mean**2
    increment = _compute_max_influence(costs, max_costs, weights) / len(costs)
    return intervals.compute_gamma_interval(mean, variance, increment, float(max_costs.max()))


# A paired comparison likewise allows for one more such error by each model.
EXPECTED_COST = Estimator(
    interval_fn=estimate_expected_cost, influence_fn=_compute_influences, min_influence_fn=_compute_max_influence
)
