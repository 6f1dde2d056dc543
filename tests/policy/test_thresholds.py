import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.policy.simulated import simulate_calibration_scores
from tfrobust.policy.thresholds import (
    get_max_failure_count,
    get_min_accepted_count,
    propose_thresholds,
    select_threshold,
)


def simulate_thresholds(error_rate, image_count, max_error, simulation_count):
    generator = np.random.default_rng(0)
    for _ in range(simulation_count):
        scores = simulate_calibration_scores(generator, image_count, error_rate)
        candidates = propose_thresholds(scores.fitting.confidence)
        yield select_threshold(scores.testing.confidence, scores.testing.is_correct, candidates, max_error)


def test_risk_bound_holds_with_95_percent_confidence():
    """The error at confidence c is 0.2·(1 − c), so the true risk above t is 0.1·(1 − t)."""
    thresholds = simulate_thresholds(lambda confidence, _: 0.2 * (1 - confidence), 2500, 0.05, 600)
    risks = np.array([0 if threshold is None else 0.1 * (1 - threshold) for threshold in thresholds])
    assert np.mean(risks <= 0.05) >= 0.95
    assert np.median(risks) > 0.03  # The bound is not met by accepting almost nothing.


def test_family_wise_error_rate_is_at_most_alpha():
    """Every threshold's risk is just above the bound, so every guarantee is false."""
    false_guarantee_count = sum(
        threshold is not None for threshold in simulate_thresholds(lambda *_: 0.0501, 5000, 0.05, 1000)
    )
    assert false_guarantee_count <= stats.binom.ppf(0.99, 1000, 0.05)


def test_low_label_noise_is_feasible():
    thresholds = list(
        simulate_thresholds(lambda confidence, _: 0.006 + 0.5 * np.exp(-confidence / 0.04), 50_000, 0.01, 40)
    )
    assert None not in thresholds
    assert max(thresholds) < 0.15


@given(st.floats(0.002, 0.5), st.sampled_from([0.05, 0.01]), st.integers(0, 3000))
def test_min_accepted_count_is_necessary_and_sufficient(max_error, alpha, extra_count):
    min_count = get_min_accepted_count(max_error, alpha)
    assert (1 - max_error) ** min_count <= alpha * (1 + 1e-9) < (1 - max_error) ** (min_count - 1)
    for image_count, expected in ((min_count - 1, None), (min_count + extra_count, 0)):
        confidence = np.linspace(0.5, 1, image_count)
        threshold = select_threshold(confidence, confidence > 0, np.linspace(0, 1, 41), max_error, alpha)
        assert threshold == expected


def test_candidates_avoid_repeated_confidences():
    confidence = np.random.default_rng(0).choice(np.float32([0.6, 0.7, 0.9]), 500)
    assert propose_thresholds(confidence) == pytest.approx([0.8, 0.65, 0])


@given(st.integers(1, 2000), st.floats(0.001, 0.9))
def test_max_ood_accepted_count_inverts_clopper_pearson_bound(image_count, max_rate):
    max_count = get_max_failure_count(image_count, max_rate, 0.05)
    assert max_count < 0 or stats.beta.ppf(0.95, max_count + 1, image_count - max_count) <= max_rate + 1e-9
    assert (
        max_count + 1 == image_count
        or stats.beta.ppf(0.95, max_count + 2, image_count - max_count - 1) > max_rate - 1e-9
    )
