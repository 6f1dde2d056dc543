"""The false positive rate and the power of the validity issues."""

import numpy as np
import pytest

from tests.metrics.simulation import simulate_predictions
from tfrobust.metrics.validity import find_validity_issues


def measure_issue_rate(class_sizes, accuracy, model_count=300):
    """Returns the fraction of simulated models with a validity issue. `accuracy` is a scalar, or one per class."""
    rng = np.random.default_rng(0)
    class_count = len(class_sizes)
    labels = np.repeat(np.arange(class_count), class_sizes)
    image_accuracies = np.resize(accuracy, class_count)[labels]
    predictions = (simulate_predictions(rng, labels, class_count, image_accuracies) for _ in range(model_count))
    return np.mean([bool(find_validity_issues(labels, y_pred, class_count)) for y_pred in predictions])


@pytest.mark.parametrize(
    ("class_sizes", "accuracy"),
    [
        ([1] * 1000, 0.7),
        ([1] * 1000, 0.03),
        ([10] * 100, 0.7),
        ([100] * 10, 0.3),
        ([10] * 10, 0.55),
        ([2] * 10, 0.6),
        ([1] * 10, 0.8),
        ([3, 3], 0.95),
        ([5, 5], 0.9),
        ([10, 10], 0.85),
        ([50, 50], 0.7),
        ([500, 500], 0.62),
        ([9950, 50], [0.94, 1]),
        ([1000, 5], [0.95, 0.8]),
        ([2000, 40], [0.999, 0.3]),
    ],
)
def test_false_positive_rate_for_trained_models(class_sizes, accuracy):
    assert measure_issue_rate(class_sizes, accuracy) <= 0.02


@pytest.mark.parametrize(
    ("class_sizes", "accuracy", "min_power"),
    [
        ([1] * 1000, 0.001, 0.98),
        ([100] * 10, 0.1, 1),
        ([100] * 10, 0.18, 1),
        ([5] * 10, 0.1, 0.98),
        ([500, 500], 0.5, 1),
        ([50, 50], 0.5, 0.92),
        ([990, 10], 0.5, 0.92),
        ([990, 10], [0.99, 0.01], 0.88),
        ([999, 1], [1, 0], 1),
    ],
)
def test_power_for_chance_level_models(class_sizes, accuracy, min_power):
    assert measure_issue_rate(class_sizes, accuracy) >= min_power


@pytest.mark.parametrize(
    ("class_size", "correct_count", "is_weak"), [(10, 0, True), (9, 0, False), (20, 1, True), (19, 1, False)]
)
def test_weak_class_needs_10_images_and_at_most_5_percent_recall(class_size, correct_count, is_weak):
    labels = np.repeat([0, 1, 2], [100, 100, class_size])
    y_pred = np.where(np.arange(len(labels)) < 200 + correct_count, labels, 0)
    issues = find_validity_issues(labels, y_pred, 3, ["cat", "dog", "fox"])
    assert [issue.kind for issue in issues] == (["weak_class"] if is_weak else [])
    assert all(f"fox ({correct_count} of {class_size})" in issue.reason for issue in issues)
    assert not find_validity_issues(labels, y_pred, 3, allow_weak_classes=True)


def test_allow_weak_classes_still_reports_chance_level():
    labels = (np.arange(1000) < 25).astype(int)
    [issue] = find_validity_issues(labels, np.zeros(1000, int), 2, ["good", "defect"], allow_weak_classes=True)
    assert issue.kind == "at_chance"
    assert "defect (0 of 25)" in issue.reason
