import numpy as np
import pytest
from hypothesis import given
from scipy import special, stats
from sklearn import metrics

from tests.metrics.simulation import RNG_STRATEGY, measure_interval_coverage
from tfrobust.metrics import one_vs_rest
from tfrobust.metrics.classification import compute_class_log_odds
from tfrobust.stats.paired_comparison import estimate_paired_difference

ESTIMATORS = {
    "recall": one_vs_rest.RECALL,
    "corruption_recall": one_vs_rest.RECALL,
    "precision": one_vs_rest.PRECISION,
    "f1": one_vs_rest.F1,
    "average_precision": one_vs_rest.AVERAGE_PRECISION,
}


def simulate_columns(rng, name, separation, threshold, shared_noise):
    """Returns the columns of the metric `name` for normal scores, with 5% positives."""
    is_positive = np.arange(len(shared_noise)) < len(shared_noise) // 20
    scores = separation * is_positive + 0.8 * shared_noise + 0.6 * rng.normal(size=len(is_positive))
    weights = np.ones(len(scores))
    match name:
        case "recall":
            return [np.where(is_positive, scores > threshold, np.nan)]
        case "corruption_recall":
            return [np.where(is_positive, rng.binomial(15, special.expit(4 * (scores - threshold))) / 15, np.nan)]
        case "average_precision":
            return [scores, is_positive, weights]
    return [is_positive, scores > threshold, weights]


def compute_population_value(name, separation, threshold):
    rng = np.random.default_rng(1)
    columns = simulate_columns(rng, name, separation, threshold, rng.normal(size=200_000))
    match name:
        case "precision" | "f1":
            return getattr(metrics, f"{name}_score")(*columns[:2])
        case "average_precision":
            return metrics.average_precision_score(columns[1], columns[0])
    return np.nanmean(columns[0])


@given(RNG_STRATEGY)
def test_values_match_scikit_learn_with_ties_and_weights(rng):
    is_positive = np.arange(60) < 12
    scores = rng.integers(6, size=60) + is_positive
    is_predicted = scores >= scores.max() - 1
    weights = np.where(is_positive, rng.random() + 0.1, 1)
    for estimator, columns, expected in (
        (one_vs_rest.PRECISION, [is_positive, is_predicted], metrics.precision_score),
        (one_vs_rest.F1, [is_positive, is_predicted], metrics.f1_score),
        (
            one_vs_rest.AVERAGE_PRECISION,
            [scores, is_positive],
            lambda a, b, **kw: metrics.average_precision_score(b, a, **kw),
        ),
    ):
        assert estimator.estimate([*columns, weights]).value == pytest.approx(expected(*columns, sample_weight=weights))


@pytest.mark.parametrize("name", ["precision", "f1", "average_precision"])
def test_influences_are_derivatives_by_the_weights(name):
    rng = np.random.default_rng(0)
    *columns, weights = simulate_columns(rng, name, 2, 1, rng.normal(size=100))
    value, influences = ESTIMATORS[name].influence_fn(*columns, weights)
    values = np.array([ESTIMATORS[name].compute_value([*columns, weights + 1e-6 * row]) for row in np.eye(100)])
    assert influences == pytest.approx(100 * (values - value) / 1e-6, abs=1e-3)


def test_curves_match_scikit_learn():
    rng = np.random.default_rng(0)
    scores, is_positive, weights = simulate_columns(rng, "average_precision", 2, 1, rng.normal(size=2000))
    curves = one_vs_rest.compute_curves(scores, is_positive, weights)
    precisions, recalls, _ = metrics.precision_recall_curve(is_positive, scores)
    false_positive_rates, true_positive_rates, _ = metrics.roc_curve(is_positive, scores, drop_intermediate=False)
    for key, expected in (
        ("precision", [recalls, precisions]),
        ("false_positive_rate", [true_positive_rates, false_positive_rates]),
    ):
        assert set(zip(curves["recall"], curves[key], strict=True)) <= set(map(tuple, np.round(expected, 6).T))


def test_saturated_probabilities_keep_their_order():
    log_probabilities = special.log_softmax(np.float32([[0, 30], [0, 40], [0, 50]]), axis=1)
    assert compute_class_log_odds(log_probabilities, 1) == pytest.approx([30, 40, 50])


def test_precision_of_a_class_that_is_never_predicted_is_undefined():
    columns = [np.arange(20) < 5, np.zeros(20, bool), np.ones(20)]
    assert one_vs_rest.PRECISION.estimate(columns) is None
    assert estimate_paired_difference(one_vs_rest.PRECISION, columns, columns) is None


@pytest.mark.parametrize("count", [10, 11, 25, 100])
def test_exact_recall_coverage_for_every_recall(count):
    _, lows, highs = np.transpose([one_vs_rest.estimate_recall(np.arange(count) < hits) for hits in range(count + 1)])
    recalls = np.linspace(0.001, 0.999, 999)[:, None]
    probabilities = stats.binom.pmf(np.arange(count + 1), count, recalls)
    assert probabilities.sum(axis=1, where=(lows <= recalls) & (recalls <= highs)).min() >= 0.93


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(("separation", "threshold"), [(1, 1.5), (2.5, 2), (4, 2.5)])
def test_coverage_with_ten_positives(name, separation, threshold):
    value = compute_population_value(name, separation, threshold)
    change = value - compute_population_value(name, 2, 1)

    def estimate_value(rng):
        return ESTIMATORS[name].estimate(simulate_columns(rng, name, separation, threshold, rng.normal(size=200)))

    def estimate_change(rng):
        noise = rng.normal(size=200)
        first, second = (simulate_columns(rng, name, *model, noise) for model in ((separation, threshold), (2, 1)))
        return estimate_paired_difference(ESTIMATORS[name], first, second).estimate

    assert measure_interval_coverage(value, estimate_value, 400) >= 0.93
    assert measure_interval_coverage(change, estimate_change, 400) >= 0.93
