"""Label errors are detected, and a model's own misclassifications are not flagged."""

import numpy as np
import pytest
from scipy import special

from tests.metrics.simulation import simulate_predictions
from tfrobust.metrics.label_noise import compute_label_error_probabilities


def simulate_calibrated_logits(rng, count, class_count, margin):
    """Returns logits that are the true log-odds, and the true classes."""
    y_true = rng.integers(class_count, size=count)
    return margin * (rng.normal(size=(count, class_count)) + margin * np.eye(class_count)[y_true]), y_true


@pytest.mark.parametrize("sharpness", [0.4, 1, 2.5])
def test_label_errors_are_detected_at_any_temperature(sharpness):
    rng = np.random.default_rng(0)
    logits, y_true = simulate_calibrated_logits(rng, 10_000, 10, 4.25)
    noisy_labels = simulate_predictions(rng, y_true, 10, 0.97)
    is_mislabeled = noisy_labels != y_true
    is_flagged = compute_label_error_probabilities(special.softmax(sharpness * logits, 1), noisy_labels) > 0.5
    assert is_flagged[is_mislabeled].mean() >= 0.9
    assert is_mislabeled[is_flagged].mean() >= 0.9


@pytest.mark.parametrize(("class_count", "margin"), [(2, 1), (10, 2), (10, 4), (1000, 4)])
def test_false_positive_rate_on_clean_labels(class_count, margin):
    logits, y_true = simulate_calibrated_logits(np.random.default_rng(0), 2000, class_count, margin)
    assert np.mean(compute_label_error_probabilities(special.softmax(logits, 1), y_true) > 0.5) <= 0.002
