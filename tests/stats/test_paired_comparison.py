"""Paired differences against SciPy, and their error rates in simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from tests.metrics.simulation import (
    RNG_STRATEGY,
    measure_interval_coverage,
    simulate_binary_model,
    simulate_overconfident_model,
    simulate_predictions,
)
from tfrobust.metrics import calibration, classification, coverage, ood, risk_coverage
from tfrobust.stats.estimators import MEDIAN, PROPORTION, make_bounded_mean_estimator
from tfrobust.stats.paired_comparison import compute_critical_score, estimate_paired_difference, find_common_rows

MEAN = make_bounded_mean_estimator(-np.inf, np.inf)


@given(st.integers(0, 40), st.integers(1, 40))
def test_binary_score_matches_exact_mcnemar_test(loss_count, win_count):
    first = np.repeat([False, True, True], [loss_count, win_count, 500])
    second = np.repeat([True, False, True], [loss_count, win_count, 500])
    score = estimate_paired_difference(PROPORTION, [first], [second]).score
    assert 2 * special.ndtr(-score) == pytest.approx(stats.binomtest(win_count, win_count + loss_count).pvalue)


@given(RNG_STRATEGY)
def test_mean_difference_approximates_paired_t_interval(rng):
    first, second = rng.normal(size=(2, 2000))
    _, low, high = estimate_paired_difference(MEAN, [first], [second]).estimate
    assert (low, high) == pytest.approx(stats.ttest_rel(first, second).confidence_interval(), abs=2e-3)


def test_rows_with_nan_are_ignored():
    first = np.array([1, np.nan, 3, 9])
    second = np.array([0, 5, 2, np.nan])
    assert estimate_paired_difference(MEAN, [first], [second]).estimate.value == 1
    assert estimate_paired_difference(MEAN, [first[1:2]], [second[1:2]]) is None


def test_auroc_difference_is_undefined_for_one_class():
    columns = [np.arange(4.0), np.ones(4, bool)]
    assert estimate_paired_difference(ood.AUROC, columns, columns) is None


def test_duplicate_ids_are_paired_by_order_of_occurrence():
    first_rows, second_rows = find_common_rows(np.array([7, 3, 7], np.uint64), np.array([9, 7, 7], np.uint64))
    assert sorted(zip(first_rows, second_rows, strict=True)) == [(0, 1), (2, 2)]


def test_critical_score_is_quantile_of_range():
    ranges = np.ptp(np.random.default_rng(0).normal(size=(40_000, 10)), axis=1)
    assert compute_critical_score(10) == pytest.approx(np.quantile(ranges, 0.95) / 2**0.5, rel=0.01)


def draw_accuracy_columns(rng, count, is_better):
    return [rng.random(count) < (0.99 if is_better else 0.98)]


def draw_radius_columns(rng, count, is_better):
    return [np.where(rng.random(count) < 0.05, np.inf, rng.gamma(2 + is_better, size=count))]


def draw_ece_columns(rng, count, is_better):
    return simulate_binary_model(rng, count, 10.8, 1)[:2] if is_better else simulate_overconfident_model(rng, count)


def draw_f1_columns(rng, count, is_better):
    y_true = np.arange(count) % 10
    return y_true, simulate_predictions(rng, y_true, 10, np.where(y_true == 0, 0.8, 0.95 if is_better else 0.8))


def draw_recall_columns(rng, count, is_better):
    y_true, y_pred = draw_f1_columns(rng, count, is_better)
    return y_true, y_pred == y_true


def draw_aurc_columns(rng, count, is_better):
    return simulate_binary_model(rng, count, 4 if is_better else 3)[:2]


def draw_coverage_columns(rng, count, is_better):
    return [rng.beta(8 + 4 * is_better, 12, count)]


def draw_ood_columns(rng, count, is_better):
    is_positive = np.arange(count) % 3 > 0
    return rng.normal(size=count) + is_positive * (2.5 if is_better else 2), is_positive


@pytest.mark.parametrize(
    ("estimator", "draw_columns"),
    [
        pytest.param(PROPORTION, draw_accuracy_columns, id="proportion"),
        pytest.param(MEDIAN, draw_radius_columns, id="median"),
        pytest.param(calibration.ECE, draw_ece_columns, id="ece"),
        pytest.param(classification.MACRO_F1, draw_f1_columns, id="macro_f1"),
        pytest.param(classification.LOWEST_RECALL, draw_recall_columns, id="lowest_recall"),
        pytest.param(risk_coverage.AURC, draw_aurc_columns, id="aurc"),
        pytest.param(coverage.COEFFICIENT_OF_VARIATION, draw_coverage_columns, id="coverage_cv"),
        pytest.param(coverage.INDEX_OF_DISPERSION, draw_coverage_columns, id="coverage_dispersion"),
        pytest.param(ood.AUROC, draw_ood_columns, id="auroc"),
        pytest.param(ood.FPR95, draw_ood_columns, id="fpr95"),
    ],
)
def test_difference_interval_coverage(estimator, draw_columns):
    def draw_pair(rng, count):
        return [draw_columns(rng, count, is_better) for is_better in (True, False)]

    def estimate_difference(rng):
        return estimate_paired_difference(estimator, *draw_pair(rng, 500)).estimate

    first_value, second_value = map(estimator.compute_value, draw_pair(np.random.default_rng(1), 300_000))
    repeat_count, min_coverage = (500, 0.93) if estimator.influence_fn else (60, 0.9)
    assert measure_interval_coverage(first_value - second_value, estimate_difference, repeat_count) >= min_coverage


def is_ece_difference_significant(first_model, second_model):
    return estimate_paired_difference(
        calibration.ECE, first_model[:2], second_model[:2]
    ).score > compute_critical_score(2)


@pytest.mark.parametrize("margins", [(3.3, 3.3), (5.4, 3.3), (10.8, 3.3), (10.8, 1.0)])
def test_ece_false_positive_rate_for_calibrated_models(margins):
    rng = np.random.default_rng(0)
    pairs = ([simulate_binary_model(rng, 1000, margin, sharpness=1) for margin in margins] for _ in range(300))
    assert np.mean([is_ece_difference_significant(*pair) for pair in pairs]) <= 0.05


def test_ece_power_for_overconfident_model():
    rng = np.random.default_rng(0)
    pairs = ([simulate_binary_model(rng, 2000, 3.3, sharpness) for sharpness in (1, 3)] for _ in range(50))
    assert np.mean([is_ece_difference_significant(*pair) for pair in pairs]) >= 0.9
