"""The `Estimator`s of a mean, a proportion and a median. Those of particular metrics are in `tfrobust.metrics`."""

import functools
from collections.abc import Callable

import numpy as np

from tfrobust.core.results import Estimate, Estimator
from tfrobust.stats import intervals
from tfrobust.stats.guided_median import compute_guided_median, estimate_guided_median


def _compute_mean_influences(values: np.ndarray, *_: np.ndarray) -> tuple[float, np.ndarray]:
    return float(np.mean(values, dtype=np.float64)), values.astype(np.float64)


def make_mean_estimator(interval_fn: Callable[..., Estimate]) -> Estimator:
    """Returns the estimator of the mean of the first column. Further columns are passed only to `interval_fn`."""
    return Estimator(interval_fn=interval_fn, influence_fn=_compute_mean_influences, is_mean=True)


def make_bounded_mean_estimator(min_value: float, max_value: float) -> Estimator:
    """Returns the estimator of the mean of a column in [`min_value`, `max_value`], with Student's interval."""
    return make_mean_estimator(functools.partial(intervals.estimate_mean, min_value=min_value, max_value=max_value))


def _prepare_median_columns(values: np.ndarray, guides: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Clips infinite `values` to the largest finite one. Without `guides`, the values are their own guides."""
    values = np.minimum(values, values[np.isfinite(values)].max(initial=0))
    return values, values if guides is None else guides


PROPORTION = make_mean_estimator(intervals.estimate_proportion)
# The columns are non-negative values, and optionally their guides.
MEDIAN = Estimator(
    interval_fn=lambda *columns: estimate_guided_median(*_prepare_median_columns(*columns)),
    bootstrap_fn=lambda *columns: compute_guided_median(*_prepare_median_columns(*columns)),
    has_guide=True,
)
