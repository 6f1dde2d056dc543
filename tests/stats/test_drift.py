"""The drift tests against SciPy, and their false alarm rates."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tfrobust.stats.drift import (
    build_drift_reference,
    compare_class_distributions,
    compare_score_distributions,
    compute_acceptance_drop,
    compute_binomial_bounds,
    compute_frequency_change_bounds,
)


def build_distribution(scores):
    count = len(scores)
    return build_drift_reference(scores, None, np.zeros(count, int), np.ones(count, bool))["confidence"]


@given(st.integers(0, 10_000), st.integers(2, 3000), st.integers(2, 500), st.sampled_from([1, 2, 5]))
def test_ks_distance_matches_scipy_within_cut_spacing(seed, reference_count, new_count, decimals):
    rng = np.random.default_rng(seed)
    reference_scores, new_scores = (
        np.round(rng.beta(rng.uniform(1, 9), 0.3, count), decimals) for count in (reference_count, new_count)
    )
    expected = stats.ks_2samp(reference_scores, new_scores, method="asymp").statistic
    # The means of two adjacent groups may lie at their outer ends.
    cut_spacing = 2 * np.ceil(reference_count / np.clip(reference_count // 10, 1, 200)) / reference_count
    distance = compare_score_distributions(build_distribution(reference_scores), new_scores, 0.05, 0).distance
    assert expected - cut_spacing <= distance <= expected + 1e-9


def test_cuts_reveal_no_individual_score():
    scores = np.round(np.linspace(0.1, 0.9, 50), 5)
    assert not np.isin(build_distribution(scores)["cuts"], scores).any()


def test_reference_is_small_json():
    confidence, distance = np.random.default_rng(0).random((2, 100_000), np.float32)
    reference = build_drift_reference(confidence, distance, np.arange(100_000) % 3, confidence > 0.5)
    assert json.loads(json.dumps(reference)) == reference
    assert len(json.dumps(reference)) < 20_000


def test_all_zero_distances_are_not_stored():
    confidence = np.linspace(0.1, 1, 100)
    assert build_drift_reference(confidence, np.zeros(100), np.zeros(100, int), confidence > 0)["distance"] is None


def test_rounding_error_in_saturated_confidence_is_not_drift():
    new_scores = np.full(500, np.float32(0.9999999))
    assert compare_score_distributions(build_distribution(np.ones(500)), new_scores, 0.05, 0).distance == 0


@pytest.mark.parametrize(("reference_count", "new_count"), [(2000, 500), (300, 20_000), (2000, 5)])
def test_false_alarm_rate_is_at_most_alpha(reference_count, new_count):
    rng = np.random.default_rng(0)
    alarm_count = sum(
        compare_score_distributions(
            build_distribution(rng.random(reference_count)), rng.random(new_count), 0.05, 0
        ).shifted
        for _ in range(400)
    )
    assert stats.binomtest(alarm_count, 400, 0.05, alternative="greater").pvalue > 0.05


def test_tolerance_holds_for_large_samples():
    rng = np.random.default_rng(0)
    scores = rng.random(200_000)
    references = [build_distribution(rng.random(500)) for _ in range(40)]

    def count_alarms(drifted_percent):
        new_scores = np.where(np.arange(len(scores)) % 100 < drifted_percent, 0, scores)
        return sum(compare_score_distributions(reference, new_scores, 0.05, 0.05).shifted for reference in references)

    assert count_alarms(4) <= 2
    assert count_alarms(20) == len(references)


@pytest.mark.parametrize("first_class_count", [57, 64], ids=["not significant", "significant"])
def test_two_class_test_matches_fishers_exact_test(first_class_count):
    counts = [first_class_count, 100 - first_class_count]
    test = compare_class_distributions(np.array([500, 500]), np.array(counts), 0.05, 0)
    assert test.distance == pytest.approx((first_class_count - 50) / 100)
    assert test.shifted == (stats.fisher_exact([[500, 500], counts]).pvalue < 0.05)
    assert test.shifted == (first_class_count == 64)


def test_class_test_with_sparse_reference_counts():
    rng = np.random.default_rng(0)

    def draw_counts(image_count, class_count=200):
        return np.bincount(rng.integers(0, class_count, image_count), minlength=200)

    tests = [
        compare_class_distributions(draw_counts(200), draw_counts(size), 0.02, 0.05) for size in [100, 50_000] * 10
    ]
    assert sum(test.shifted for test in tests) <= 1
    assert compare_class_distributions(draw_counts(200), draw_counts(100, class_count=20), 0.02, 0.05).shifted


@given(st.integers(1, 500), st.floats(0, 1))
def test_binomial_bounds_match_scipy(sample_size, rate):
    event_count = round(rate * sample_size)
    expected = stats.binomtest(event_count, sample_size).proportion_ci(0.9)
    assert compute_binomial_bounds(event_count, sample_size, 0.05) == pytest.approx(tuple(expected), abs=1e-8)


@given(st.integers(0, 10_000), st.integers(1, 2000), st.integers(1, 500))
def test_acceptance_drop_matches_fishers_exact_test(seed, reference_count, count):
    rng = np.random.default_rng(seed)
    rate = rng.uniform(0.5, 1)
    reference_accepted = int(rng.binomial(reference_count, rate))
    accepted = int(rng.binomial(count, rate * rng.uniform(0.8, 1)))
    table = [[accepted, count - accepted], [reference_accepted, reference_count - reference_accepted]]
    test = compute_acceptance_drop((reference_accepted, reference_count), (accepted, count), 0.013, tolerance=0)
    assert test.shifted == (stats.fisher_exact(table, alternative="less").pvalue <= 0.013)
    assert test.distance == pytest.approx(max(reference_accepted / reference_count - accepted / count, 0))


@given(st.integers(0, 300), st.integers(1, 300), st.integers(300, 10**5), st.integers(300, 10**5))
def test_frequency_change_bound_inverts_the_conditional_binomial_test(reference_count, count, reference_size, size):
    [factor] = compute_frequency_change_bounds(
        np.array([reference_count]), reference_size, np.array([count]), size, 0.01
    )
    low, high = stats.binomtest(count, count + reference_count).proportion_ci(0.99)
    expected = max(1, low / (1 - low) * reference_size / size, (1 - high) / high * size / reference_size)
    assert factor == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("frequencies", [[0.99, 0.01], [0.5, 0.5], [0.001] * 1000], ids=["rare", "even", "many"])
def test_frequency_change_bounds_hold_simultaneously(frequencies):
    rng = np.random.default_rng(0)
    trial_count = 2000 if len(frequencies) == 2 else 100
    error_count = sum(
        compute_frequency_change_bounds(
            rng.multinomial(20_000, frequencies), 20_000, rng.multinomial(5000, frequencies), 5000, 0.05
        ).max()
        > 1
        for _ in range(trial_count)
    )
    assert error_count <= 0.05 * trial_count
