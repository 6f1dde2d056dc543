"""The risk-coverage curve and its area."""

import numpy as np
import pytest

from tests.metrics.simulation import measure_interval_coverage, simulate_binary_model
from tfrobust.metrics.risk_coverage import compute_risks, estimate_aurc

IS_CORRECT = np.array([True, True, False, True])


def test_worked_example():
    confidence = np.array([0.6, 0.9, 0.7, 0.8])
    assert compute_risks(confidence, IS_CORRECT) == pytest.approx([0, 0, 1 / 3, 1 / 4])
    assert estimate_aurc(confidence, IS_CORRECT).value == pytest.approx(7 / 48)


def test_tied_confidences_get_their_mean_error():
    assert compute_risks(np.ones(4), IS_CORRECT) == pytest.approx([0.25] * 4)


@pytest.mark.parametrize("margin", [10.8, 3.3])
@pytest.mark.parametrize("count", [200, 1000])
def test_aurc_interval_coverage(margin, count):
    def draw_columns(rng, count):
        return simulate_binary_model(rng, count, margin)[:2]

    true_aurc = compute_risks(*draw_columns(np.random.default_rng(1), 1_000_000)).mean()
    assert measure_interval_coverage(true_aurc, lambda rng: estimate_aurc(*draw_columns(rng, count))) >= 0.93
