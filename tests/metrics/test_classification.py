"""Metrics of the predicted classes, against scikit-learn and by simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tests.metrics.simulation import RNG_STRATEGY, measure_interval_coverage
from tfrobust.metrics import classification

# Class priors, recalls and the sample size.
POPULATIONS = {
    "ten classes": (np.ones(10), np.full(10, 0.9), 1000),
    "five rare classes": (np.repeat([0.197, 0.003], 5), np.repeat([0.98, 0.6], 5), 1000),
    "five rare classes, many images": (np.repeat([0.197, 0.003], 5), np.repeat([0.98, 0.6], 5), 10_000),
    "one rare class of two": (np.array([0.99, 0.01]), np.array([0.99, 0.7]), 300),
    "Zipf's law": (1 / np.arange(1, 101), np.linspace(0.95, 0.6, 100), 1000),
    "a hundred classes": (np.ones(100), np.full(100, 0.75), 500),
}


@given(RNG_STRATEGY, st.integers(6, 30))
def test_top_k_accuracy_matches_scikit_learn(rng, class_count):
    scores = rng.normal(size=(80, class_count))
    y_true = rng.integers(class_count, size=80)
    expected = metrics.top_k_accuracy_score(y_true, scores, k=5, labels=range(class_count))
    assert classification.is_in_top_k(scores, y_true, 5).mean() == pytest.approx(expected)


@given(RNG_STRATEGY, st.integers(6, 30))
def test_lowest_recall_matches_scikit_learn(rng, class_count):
    y_true = rng.integers(class_count, size=80)
    y_pred = np.where(rng.random(80) < 0.9, y_true, 0)
    recalls = metrics.recall_score(y_true, y_pred, average=None, labels=np.unique(y_true))
    assert classification.estimate_lowest_recall(y_true, y_true == y_pred).value == pytest.approx(recalls.min())


@pytest.mark.parametrize("population", POPULATIONS)
def test_macro_f1_and_lowest_recall_interval_coverage(population):
    priors, recalls, count = POPULATIONS[population]
    off_diagonal = priors * (1 - np.eye(len(priors)))
    error_rates = off_diagonal / off_diagonal.sum(1, keepdims=True) * (1 - recalls[:, None])
    joint = (np.diag(recalls) + error_rates) * priors[:, None]
    joint /= joint.sum()

    def draw_sample(rng):
        return np.divmod(rng.choice(joint.size, count, p=joint.ravel()), len(joint))

    def estimate_lowest_recall(rng):
        y_true, y_pred = draw_sample(rng)
        return classification.estimate_lowest_recall(y_true, y_true == y_pred)

    true_f1 = np.mean(2 * np.diag(joint) / (joint.sum(0) + joint.sum(1)))
    assert (
        measure_interval_coverage(true_f1, lambda rng: classification.estimate_macro_f1(*draw_sample(rng)), 600) >= 0.93
    )
    assert measure_interval_coverage(recalls.min(), estimate_lowest_recall, 300) >= 0.93
