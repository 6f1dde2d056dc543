"""Confidence intervals against SciPy, and their coverage in simulations."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.metrics.simulation import RNG_STRATEGY, measure_interval_coverage, simulate_overconfident_model
from tfrobust.metrics import calibration, classification, ood, risk_coverage
from tfrobust.metrics.coverage import estimate_coverage_index
from tfrobust.stats import intervals


@given(st.integers(1, 500), st.floats(0, 1))
def test_proportion_has_wilson_interval(count, proportion):
    success_count = round(proportion * count)
    estimate = intervals.estimate_proportion(np.arange(count) < success_count)
    expected = stats.binomtest(success_count, count).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(expected)


@given(RNG_STRATEGY, st.integers(6, 300))
def test_median_interval_inverts_sign_test(rng, count):
    values = np.sort(rng.exponential(size=count))
    rank = int(stats.binom.ppf(0.025, count, 0.5)) - 1
    assert intervals.estimate_median(rng.permutation(values)) == (np.median(values), values[rank], values[-1 - rank])


@pytest.mark.parametrize("count", [1, 4, 256])
def test_median_interval_coverage(count):
    def estimate_median(rng):
        return intervals.estimate_median(rng.exponential(size=count))

    assert measure_interval_coverage(math.log(2), estimate_median, 400) >= 0.93


@pytest.mark.parametrize("event_count", [0, 1, 7, 40])
def test_gamma_interval_of_count_is_exact_poisson_interval(event_count):
    low = stats.chi2.ppf(0.025, 2 * event_count) / 2 if event_count else 0
    high = stats.chi2.ppf(0.975, 2 * event_count + 2) / 2
    assert intervals.compute_gamma_interval(event_count, event_count, 1) == pytest.approx((event_count, low, high))


def simulate_macro_f1(rng, count):
    y_true = rng.integers(5, size=count)
    return classification.estimate_macro_f1(y_true, np.where(rng.random(count) < 0.85, y_true, 0))


SIMULATIONS = {
    "mean": lambda rng, count: intervals.estimate_mean(rng.exponential(size=count)),
    "median": lambda rng, count: intervals.estimate_median(rng.exponential(size=count)),
    "coverage_cv": lambda rng, count: estimate_coverage_index(rng.beta(9, 5, count)),
    "ece": lambda rng, count: calibration.estimate_ece(*simulate_overconfident_model(rng, count)),
    "aurc": lambda rng, count: risk_coverage.estimate_aurc(*simulate_overconfident_model(rng, count)),
    "auroc": lambda rng, count: ood.estimate_auroc(rng.normal(2, 1, count), rng.normal(size=count)),
    "fpr95": lambda rng, count: ood.estimate_fpr95(rng.normal(3, 1, count), rng.normal(size=count)),
    "macro_f1": simulate_macro_f1,
}


@pytest.mark.parametrize("name", SIMULATIONS)
def test_interval_coverage_and_width(name):
    rng = np.random.default_rng(0)
    true_value = SIMULATIONS[name](rng, 400_000).value
    values, lows, highs = np.transpose([SIMULATIONS[name](rng, 500) for _ in range(600)])
    assert np.mean((lows <= true_value) & (true_value <= highs)) >= 0.93
    # An exact interval is 3.9 standard deviations wide. That of the ECE also allows for its bias.
    max_width = 8 if name == "ece" else 6
    assert np.mean(highs - lows) < max_width * np.std(values)
