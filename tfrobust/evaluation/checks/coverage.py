"""The coverage check: Nakajima's σ/μ of the penultimate layer's neuron coverage."""

import math

import numpy as np

from tfrobust.core.errors import CheckSkippedError
from tfrobust.core.results import (
    HIGHER_IS_BETTER,
    LOWER_IS_BETTER,
    CheckResult,
    Metric,
    Table,
    estimate_metrics,
    round_points,
)
from tfrobust.evaluation.check import Check
from tfrobust.evaluation.context import EvaluationContext
from tfrobust.metrics import coverage
from tfrobust.stats.estimators import make_bounded_mean_estimator

_MAX_BIN_COUNT = 40
_METRICS = {
    "coverage_mean": Metric(
        "coverage μ", HIGHER_IS_BETTER, ("coverage",), make_bounded_mean_estimator(0.0, 1.0), is_fraction=True
    ),
    "coverage_cv": Metric("σ/μ", LOWER_IS_BETTER, ("coverage",), coverage.COEFFICIENT_OF_VARIATION),
    "coverage_dispersion": Metric("variance/μ", LOWER_IS_BETTER, ("coverage",), coverage.INDEX_OF_DISPERSION),
}


def run(context: EvaluationContext) -> Table:
    """Returns each test image's fraction of active neurons in the penultimate layer.

    Raises:
        CheckSkippedError: If the model has no such layer, or its activations always exceed the threshold.
    """
    if skip_reason := coverage.get_coverage_skip_reason(context.model.info, context.settings.threshold):
        raise CheckSkippedError(skip_reason)
    return {"id": context.test.ids, "coverage": context.outputs.feature_columns["coverage"]}


def summarize(table: Table, context: EvaluationContext) -> CheckResult:
    """Computes μ, σ/μ, variance/μ and the histogram of the coverages in `table`."""
    coverages = table["coverage"]
    estimates = estimate_metrics(_METRICS, table)
    if skip_reason := coverage.get_index_skip_reason(coverages):
        return CheckResult(table, estimates, skip_reason=f"σ/μ is undefined, since {skip_reason}")
    layer = context.model.info.features
    assert layer is not None
    mean, standard_deviation = coverage.compute_coverage_statistics(coverages)
    is_ever_active = np.unpackbits(np.bitwise_or.reduce(context.outputs.feature_columns["firing"]), count=layer.width)
    is_saturated = mean >= coverage.SATURATED_COVERAGE
    details = {
        "threshold": context.settings.threshold,
        "std": standard_deviation,
        "never_firing": float(1 - is_ever_active.mean()),
        "cv_if_independent": math.sqrt((1 - mean) / (layer.width * mean)),
        "histogram": _compute_histogram(coverages, layer.width),
        "meaningless": is_saturated,
    }
    note = (
        f"σ/μ is meaningless here, and excluded from Nakajima's ranking: {mean:.0%} of the penultimate neurons are "
        "active, as is typical after pooling. Select an earlier layer with --layer, or raise --threshold."
    )
    return CheckResult(table, estimates, {"coverage": details}, notes=(note,) if is_saturated else ())


def _compute_histogram(coverages: np.ndarray, neuron_count: int) -> dict[str, list[float]]:
    """Bins `coverages` by an integer number of neurons, so that all bins contain equally many possible values."""
    active_counts = np.rint(coverages * neuron_count).astype(int)
    bin_width = math.ceil((np.ptp(active_counts) + 1) / _MAX_BIN_COUNT)
    bin_sizes = np.bincount((active_counts - active_counts.min()) // bin_width)
    edges = (active_counts.min() - 0.5 + bin_width * np.arange(len(bin_sizes) + 1)) / neuron_count
    return {"edges": round_points(edges), "counts": bin_sizes.tolist()}


CHECK = Check(name="coverage", version=1, metrics=_METRICS, run=run, summarize=summarize, settings=("threshold",))
