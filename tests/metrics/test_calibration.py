"""ECE, proper scoring rules and temperature scaling, against worked values and by simulation."""

import math

import numpy as np
import pytest

from tests.metrics.simulation import measure_interval_coverage, simulate_binary_model
from tfrobust.core.heads import HEADS
from tfrobust.metrics import calibration


@pytest.mark.parametrize(
    ("confidence", "is_correct", "expected"), [([0.95, 1], [1, 0], 0.475), ([0, 0.9], [1, 1], 0.55)]
)
def test_ece_includes_confidences_of_0_and_1(confidence, is_correct, expected):
    assert calibration.compute_ece(np.array(confidence), np.array(is_correct), bin_count=10) == pytest.approx(expected)


def test_ece_floor_equals_mean_ece_of_calibrated_model():
    rng = np.random.default_rng(0)
    confidence = rng.beta(8, 1, 500)
    values = [calibration.compute_ece(confidence, rng.random(500) < confidence) for _ in range(1000)]
    assert calibration.compute_ece_floor(confidence) == pytest.approx(np.mean(values), rel=0.05)


@pytest.mark.parametrize(
    ("head", "logits", "labels", "expected"),
    [
        ("softmax", [[4, 0, -1], [0, 3, 1], [2, 1, 0], [-1, 0, 5]], [0, 2, 0, 2], 1.5288096),
        ("sigmoid", [[4, 0, -1], [0, 3, 1], [2, 1, 0], [-1, 0, 5]], [0, 2, 0, 2], 2.362416),
        ("softmax", [[2, 0]] * 4, [0, 0, 0, 1], 2 / math.log(3)),
        ("softmax", [[2, 0]] * 4, [1, 1, 1, 0], calibration.TEMPERATURE_BOUNDS[1]),
        ("softmax", [[2, 0]] * 4, [0, 0, 0, 0], calibration.TEMPERATURE_BOUNDS[0]),
    ],
)
def test_fit_temperature(head, logits, labels, expected):
    assert calibration.fit_temperature(HEADS[head], np.array([logits]), np.array(labels)) == pytest.approx(expected)


@pytest.mark.parametrize("margin", [10.8, 3.3])
@pytest.mark.parametrize("sharpness", [1, 2, 0.5])
@pytest.mark.parametrize("count", [200, 1000])
def test_ece_interval_coverage(margin, sharpness, count):
    def draw_columns(rng, count):
        return simulate_binary_model(rng, count, margin, sharpness)[:2]

    true_ece = 0 if sharpness == 1 else calibration.compute_ece(*draw_columns(np.random.default_rng(1), 400_000))
    assert (
        measure_interval_coverage(true_ece, lambda rng: calibration.ECE.estimate(draw_columns(rng, count)), 200) >= 0.93
    )


@pytest.mark.parametrize("loss", ["nll", "brier"])
@pytest.mark.parametrize("margin", [10.8, 3.3])
@pytest.mark.parametrize("count", [200, 1000])
def test_loss_interval_coverage_with_few_errors(loss, margin, count):
    def draw_columns(rng, count):
        confidence, is_correct, nll = simulate_binary_model(rng, count, margin)
        return [nll, confidence] if loss == "nll" else [2 * (is_correct - confidence) ** 2]

    estimator = calibration.NLL if loss == "nll" else calibration.BRIER_SCORE
    true_loss = draw_columns(np.random.default_rng(1), 1_000_000)[0].mean()
    assert measure_interval_coverage(true_loss, lambda rng: estimator.estimate(draw_columns(rng, count)), 500) >= 0.93
