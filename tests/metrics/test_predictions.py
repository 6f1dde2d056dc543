"""Predictions against scikit-learn and each head's formula."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics

from tests.metrics.simulation import RNG_STRATEGY
from tfrobust.core.heads import HEADS
from tfrobust.metrics import classification
from tfrobust.metrics.predictions import Predictions


@given(RNG_STRATEGY, st.integers(2, 6), st.integers(3, 60))
def test_clean_metrics_match_scikit_learn(rng, class_count, count):
    logits = rng.normal(0, 3, (count, class_count))
    y_true = rng.integers(class_count, size=count)
    predictions = Predictions.from_logits(HEADS["softmax"], logits[None], y_true)
    probabilities = special.softmax(logits, 1)
    y_pred = probabilities.argmax(1)
    assert predictions.is_correct.mean() == metrics.accuracy_score(y_true, y_pred)
    assert predictions.nll.mean() == pytest.approx(metrics.log_loss(y_true, probabilities, labels=range(class_count)))
    expected_brier = np.square(probabilities - np.eye(class_count)[y_true]).sum(1).mean()
    assert predictions.brier.mean() == pytest.approx(expected_brier)
    expected_f1 = metrics.f1_score(y_true, y_pred, average="macro")
    assert classification.estimate_macro_f1(y_true, predictions.y_pred).value == pytest.approx(expected_f1)
    dense_matrix = metrics.confusion_matrix(y_true, y_pred, labels=range(class_count))
    expected_cells = [[*cell, cell_count] for cell, cell_count in np.ndenumerate(dense_matrix) if cell_count]
    assert classification.compute_sparse_confusion_matrix(y_true, predictions.y_pred).tolist() == expected_cells


@given(RNG_STRATEGY, st.sampled_from(list(HEADS)), st.integers(1, 3), st.sampled_from([0.1, 5, 300]))
def test_every_head_gives_a_distribution(rng, head_name, sample_count, scale):
    head = HEADS[head_name]
    logits = rng.normal(0, scale, (sample_count, 7, 5))
    assert np.exp(head.compute_log_probabilities(logits, np)).sum(1) == pytest.approx(1)
    predictions = Predictions.from_logits(head, logits, rng.integers(4, size=7))
    assert predictions.confidence.min() >= 0
    assert predictions.confidence.max() <= 1 + 1e-12
    assert np.isfinite(predictions.nll).all()
    assert (Predictions.from_logits(head, logits, predictions.y_true, 7.0).y_pred == predictions.y_pred).all()


@pytest.mark.parametrize(
    ("head_name", "expected"),
    [("sigmoid", special.expit(4)), ("evidential_relu", 4 / 8), ("abstain", special.softmax([4.0, 1, -2])[0])],
)
def test_confidence_follows_the_head(head_name, expected):
    predictions = Predictions.from_logits(HEADS[head_name], np.array([[[4.0, 1, -2]]]), np.array([0]))
    assert predictions.confidence[0] == pytest.approx(expected)


def test_evidential_head_without_evidence_predicts_largest_logit():
    assert Predictions.from_logits(
        HEADS["evidential_relu"], np.array([[[-3.0, -1, -2]]]), np.array([1])
    ).is_correct.all()
