import numpy as np
import pytest
from hypothesis import given
from sklearn.metrics import balanced_accuracy_score

from tests.metrics.simulation import RNG_STRATEGY, measure_interval_coverage, simulate_predictions
from tfrobust.stats.estimators import PROPORTION
from tfrobust.stats.paired_comparison import estimate_paired_difference
from tfrobust.stats.weighted_means import BALANCED_MEAN, WEIGHTED_PROPORTION, compute_sampling_weights

# Class sizes, and each class's recall.
POPULATIONS = {
    "rare": ([190, 10], [0.97, 0.7]),
    "rare with high recall": ([190, 10], [0.9, 0.9]),
    "seven classes": ([300, 60, 40, 30, 20, 10, 10], [0.95, 0.5, 0.6, 0.4, 0.9, 0.2, 0.8]),
    "many accurate classes": ([10, 12] * 50, [0.99] * 100),
    "tiny classes": ([1, 2] * 60, [0.7] * 120),
    "one stray image": ([100, 100, 1], [0.8, 0.8, 0.8]),
}


@given(RNG_STRATEGY)
def test_balanced_mean_matches_scikit_learn(rng):
    y_true = np.repeat([0, 1, 2], rng.integers(10, 80, 3))
    y_pred = simulate_predictions(rng, y_true, 3, 0.7)
    expected = balanced_accuracy_score(y_true, y_pred)
    assert BALANCED_MEAN.estimate([y_true == y_pred, y_true]).value == pytest.approx(expected)


def test_class_of_one_image_has_a_tenth_of_the_weight():
    y_true = np.repeat([0, 1, 2], [50, 20, 1])
    assert BALANCED_MEAN.estimate([y_true < 2, y_true]).value == pytest.approx(2 / 2.1)


@pytest.mark.parametrize("draw_count", [1, 5])
@pytest.mark.parametrize(
    ("estimator", "column"), [(BALANCED_MEAN, np.arange(90) % 3), (WEIGHTED_PROPORTION, np.ones(90))]
)
def test_equal_weights_give_the_plain_proportion(estimator, column, draw_count):
    first, second = np.random.default_rng(0).binomial(draw_count, 0.8, (2, 90)) / draw_count
    expected_difference = estimate_paired_difference(PROPORTION, [first], [second])
    assert estimator.estimate([first, column]) == PROPORTION.estimate([first])
    assert estimate_paired_difference(estimator, [first, column], [second, column]) == expected_difference


@pytest.mark.parametrize("draw_count", [1, 5])
@pytest.mark.parametrize("name", POPULATIONS)
def test_balanced_interval_coverage(name, draw_count):
    sizes, recalls = POPULATIONS[name]
    y_true = np.repeat(np.arange(len(sizes)), sizes)

    def estimate(rng):
        return BALANCED_MEAN.estimate([rng.binomial(draw_count, np.take(recalls, y_true)) / draw_count, y_true])

    assert measure_interval_coverage(np.mean(recalls), estimate) >= 0.93


@pytest.mark.parametrize("name", POPULATIONS)
def test_balanced_change_coverage(name):
    sizes, recalls = POPULATIONS[name]
    y_true = np.repeat(np.arange(len(sizes)), sizes)
    second_recalls = (
        np.multiply(recalls, [1] * (len(sizes) - 1) + [0.8]) if min(sizes) >= 10 else np.multiply(recalls, 0.8)
    )

    def estimate(rng):
        difficulties = rng.random(len(y_true))
        first, second = ([difficulties < np.take(values, y_true), y_true] for values in (recalls, second_recalls))
        return estimate_paired_difference(BALANCED_MEAN, first, second).estimate

    assert measure_interval_coverage(np.mean(recalls - second_recalls), estimate, 500) >= 0.93


@pytest.mark.parametrize("recalls", [(0.99, 0.3), (0.9, 0.9), (0.6, 0.1)])
def test_weighted_interval_coverage(recalls):
    y_true = np.repeat([0, 1], [190, 10])
    weights = compute_sampling_weights(y_true, np.array([9900, 100]))

    def estimate(rng):
        return WEIGHTED_PROPORTION.estimate([rng.random(200) < np.take(recalls, y_true), weights])

    assert measure_interval_coverage(np.dot(recalls, [0.99, 0.01]), estimate) >= 0.93


def test_rounded_proportional_sample_has_unit_weights():
    y_true = np.repeat([0, 1, 2], [34, 33, 33])
    assert compute_sampling_weights(y_true, np.full(3, 1000)) == pytest.approx(np.ones(100))
