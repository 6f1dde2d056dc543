"""Neuron coverage against a worked example."""

import math

import numpy as np
import pytest

from tests.metrics.simulation import measure_interval_coverage
from tfrobust.metrics.coverage import compute_coverage, estimate_coverage_index


def test_worked_example():
    coverages = compute_coverage(np.array([[1, 0, 0, 0], [1, 2, 0, 0], [1, 2, 3, 0], [1, 2, 3, 4]]))
    assert coverages.mean() == 0.625
    assert estimate_coverage_index(coverages).value == pytest.approx(0.4472136)
    assert estimate_coverage_index(coverages, power=2).value == pytest.approx(0.125)


def test_activation_at_threshold_is_inactive():
    assert compute_coverage(np.array([[1, 2, 3, 4]]), threshold=2).tolist() == [0.5]


@pytest.mark.parametrize("coverages", [[0.0, 0.0], [1.0, 1.0], [0.5]])
def test_index_is_undefined_for_degenerate_sample(coverages):
    assert estimate_coverage_index(np.array(coverages)) is None


def test_index_interval_coverage():
    true_index = math.sqrt(8 * 12 / (400 * 21)) / 0.4
    assert (
        measure_interval_coverage(true_index, lambda rng: estimate_coverage_index(rng.beta(8, 12, 200)), 2000) >= 0.93
    )
