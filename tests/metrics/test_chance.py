"""Cohen's κ and the tests against chance, compared with scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from tests.metrics.simulation import RNG_STRATEGY, simulate_predictions
from tfrobust.metrics.chance import compute_binomial_p_value, compute_kappa, is_above_chance, is_at_chance


@given(RNG_STRATEGY, st.integers(2, 8), st.floats(0, 1))
def test_kappa_matches_scikit_learn(rng, class_count, accuracy):
    y_true = rng.integers(class_count, size=60)
    y_pred = simulate_predictions(rng, y_true, class_count + 1, accuracy)
    assert compute_kappa(y_true, y_pred) == pytest.approx(metrics.cohen_kappa_score(y_true, y_pred))


def test_kappa_of_constant_labels_is_zero():
    assert compute_kappa(np.full(5, 2), np.full(5, 2)) == 0


@given(st.integers(1, 300), st.floats(0, 1), st.floats(0.01, 0.99))
def test_binomial_p_value_matches_scipy(count, success_fraction, probability):
    success_count = round(success_fraction * count)
    expected = stats.binomtest(success_count, count, probability, alternative="greater").pvalue
    assert compute_binomial_p_value(success_count, count, probability) == pytest.approx(expected)


@pytest.mark.parametrize(("count", "expected"), [(0, False), (8, False), (10, True)])
def test_perfect_binary_predictions_are_above_chance_once_significant(count, expected):
    y_true = np.arange(count) % 2  # The p-value is 2^-count.
    assert is_above_chance(y_true, y_true, 0.001) == expected


def test_is_at_chance():
    rng = np.random.default_rng(0)
    balanced_labels = rng.integers(10, size=1000)
    imbalanced_labels = (rng.random(1000) < 0.05).astype(int)
    assert not is_at_chance(balanced_labels, np.where(rng.random(1000) < 0.5, balanced_labels, 0), 10)
    assert is_at_chance(balanced_labels, rng.integers(10, size=1000), 10)
    assert is_at_chance(imbalanced_labels, np.zeros_like(imbalanced_labels), 2)
    assert is_at_chance(imbalanced_labels, 1 - imbalanced_labels, 2)
    assert not is_at_chance(np.full(20, 3), np.full(20, 3), 10)


def test_rare_class_detector_is_not_at_chance():
    rows = np.arange(10_000)
    assert not is_at_chance((rows < 50).astype(int), (rows < 648).astype(int), 2)


def test_weak_binary_model_is_not_at_chance():
    y_true = np.arange(100) % 2
    assert not is_at_chance(y_true, np.where(np.arange(100) < 59, y_true, 1 - y_true), 2)
