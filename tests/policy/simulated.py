"""Simulated scores with known error rates: the confidence is uniform, and the error rate is a function of it."""

import numpy as np

from tfrobust.policy.guarantee import CalibrationScores
from tfrobust.policy.scores import DecisionScores


def simulate_scores(generator, image_count, error_rate, class_count=1):
    """`error_rate` takes the confidences and the predicted classes. Distances are uniform in [0, 0.5]."""
    confidence = generator.random(image_count, np.float32)
    label = generator.integers(class_count, size=image_count)
    y_true = np.where(generator.random(image_count) < error_rate(confidence, label), label + 1, label)
    return DecisionScores(label, confidence, generator.random(image_count) / 2, y_true)


def simulate_calibration_scores(generator, image_count, error_rate, class_count=1, ood_sets=(), has_distance=False):
    splits = (
        simulate_scores(generator, size, error_rate, class_count)
        for size in (image_count // 5, image_count - image_count // 5)
    )
    return CalibrationScores(*splits, class_count, ood_sets, has_distance)


def compute_true_risk(error_rate, threshold, label=0):
    """Returns the true error rate among the inputs whose confidence is at least `threshold`."""
    return float(np.mean(error_rate(np.linspace(threshold, 1, 2001), label)))
