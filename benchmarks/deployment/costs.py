"""The decision rule of --costs against TunedThresholdClassifierCV, and the coverage of its intervals."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import make_scorer
from sklearn.model_selection import StratifiedShuffleSplit, TunedThresholdClassifierCV

from benchmarks.fixtures import BenchmarkFixtures
from tfrobust.core.heads import log_softmax
from tfrobust.metrics.expected_cost import EXPECTED_COST
from tfrobust.policy.costs import fit_class_calibration, predict_min_cost
from tfrobust.stats.intervals import compute_t_half_width
from tfrobust.stats.paired_comparison import estimate_paired_difference

_SPLIT_COUNT = 50
_FIT_FRACTIONS = (0.1, 0.5)
_MISS_COSTS = (5, 20)
_THRESHOLD_COUNTS = (100, 1000)
_SIMULATION_COUNT = 400
# Each row has the numbers of positives and negatives, the cost of a miss, and two models' distances between the means
# of the classes' scores, which have unit variance.
_SIMULATIONS = [
    (10, 160, 20, (2.0, 1.5)),
    (10, 990, 100, (3.0, 2.0)),
    (10, 160, 5, (4.0, 3.0)),
    (60, 940, 20, (2.0, 2.0)),
]
_SCORE_CORRELATION = 0.7


class _LogOddsClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier whose only input is its log odds."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        self.classes_ = np.arange(2)
        return self

    def decision_function(self, x: np.ndarray) -> np.ndarray:
        return x[:, 0]


def _compute_mean_cost(y_true: np.ndarray, y_pred: np.ndarray, cost_matrix: np.ndarray) -> float:
    return float(cost_matrix[y_true, y_pred].mean())


def _tune_threshold(
    log_odds: np.ndarray, labels: np.ndarray, cost_matrix: np.ndarray, threshold_count: int
) -> TunedThresholdClassifierCV:
    """Tunes scikit-learn's threshold on all the fitting images, with their cost as the objective.

    The candidates are spaced evenly in log odds. In probabilities they would be too coarse near 0.
    """
    return TunedThresholdClassifierCV(
        _LogOddsClassifier().fit(log_odds, labels),
        scoring=make_scorer(_compute_mean_cost, greater_is_better=False, cost_matrix=cost_matrix),
        thresholds=threshold_count,
        cv="prefit",
        refit=False,
    ).fit(log_odds, labels)


def _compare_rules(log_odds: np.ndarray, labels: np.ndarray, miss_cost: float, fit_fraction: float) -> str:
    """Fits each rule on `fit_fraction` of the images and scores it on the others, in each of the splits.

    scikit-learn is credited with the best of `_THRESHOLD_COUNTS` on the scored images.
    """
    cost_matrix = np.array([[0, 1], [miss_cost, 0]])
    log_probabilities = _to_log_probabilities(log_odds)
    features = log_odds[:, None]
    splitter = StratifiedShuffleSplit(_SPLIT_COUNT, train_size=fit_fraction, random_state=0)
    costs = []
    for fit_rows, fresh_rows in splitter.split(features, labels):
        calibration = fit_class_calibration(log_probabilities[fit_rows], labels[fit_rows], cost_matrix)
        rivals = [
            _tune_threshold(features[fit_rows], labels[fit_rows], cost_matrix, count) for count in _THRESHOLD_COUNTS
        ]
        predictions = [
            (log_odds[fresh_rows] > 0).astype(int),
            predict_min_cost(calibration, log_probabilities[fresh_rows], cost_matrix),
            *(rival.predict(features[fresh_rows]) for rival in rivals),
        ]
        costs.append([_compute_mean_cost(labels[fresh_rows], predicted, cost_matrix) for predicted in predictions])
    argmax_costs, rule_costs, *rival_costs = np.transpose(costs)
    best_rival_costs = min(rival_costs, key=np.mean)
    differences = rule_costs - best_rival_costs
    return (
        f"miss cost {miss_cost}, {labels[fit_rows].sum()} positives to fit on: argmax {argmax_costs.mean():.3f}, "
        f"tfrobust {rule_costs.mean():.3f}, scikit-learn {best_rival_costs.mean():.3f}, "
        f"difference {differences.mean():+.4f} ± {compute_t_half_width(differences):.4f} over the splits"
    )


def _to_log_probabilities(log_odds: np.ndarray) -> np.ndarray:
    return log_softmax(np.stack([np.zeros_like(log_odds), log_odds], axis=1), np)


def _cross_fit(
    scores: np.ndarray, labels: np.ndarray, cost_matrix: np.ndarray, distance: float
) -> tuple[list[np.ndarray], float]:
    """Returns the columns of `EXPECTED_COST` after cross-fitting, and the exact expected cost of the fitted rules."""
    log_probabilities = _to_log_probabilities(scores)
    costs = np.empty(len(labels))
    exact_costs = np.empty(len(labels))
    is_even = np.arange(len(labels)) % 2 == 0
    for is_scored in (is_even, ~is_even):
        calibration = fit_class_calibration(log_probabilities[~is_scored], labels[~is_scored], cost_matrix)
        scored_labels = labels[is_scored]
        predicted = predict_min_cost(calibration, log_probabilities[is_scored], cost_matrix)
        costs[is_scored] = cost_matrix[scored_labels, predicted]
        threshold = -calibration.temperature * (np.diff(calibration.biases)[0] + np.log(cost_matrix[1, 0]))
        class_costs = np.array([special.ndtr(-threshold), cost_matrix[1, 0] * special.ndtr(threshold - distance)])
        exact_costs[is_scored] = class_costs[scored_labels]
    return [costs, cost_matrix.max(axis=1)[labels], np.ones(len(labels))], float(exact_costs.mean())


def _simulate_coverage(positive_count: int, negative_count: int, miss_cost: float, distances: tuple[float, ...]) -> str:
    """Measures how often the intervals of a cost, and of the difference between two models' costs, are correct."""
    generator = np.random.default_rng(0)
    cost_matrix = np.array([[0, 1], [miss_cost, 0]])
    labels = np.repeat([0, 1], [negative_count, positive_count])
    covariance = [[1, _SCORE_CORRELATION], [_SCORE_CORRELATION, 1]]
    is_covered = []
    for _ in range(_SIMULATION_COUNT):
        noises = generator.multivariate_normal([0, 0], covariance, len(labels)).T
        (first, first_cost), (second, second_cost) = (
            _cross_fit(noise + distance * labels, labels, cost_matrix, distance)
            for noise, distance in zip(noises, distances, strict=True)
        )
        estimate = EXPECTED_COST.estimate(first)
        difference = estimate_paired_difference(EXPECTED_COST, first, second)
        assert estimate
        assert difference
        _, low, high = difference.estimate
        is_covered.append([estimate.low <= first_cost <= estimate.high, low <= first_cost - second_cost <= high])
    coverage, paired_coverage = np.mean(is_covered, axis=0)
    return (
        f"{positive_count} positives, {negative_count} negatives, miss cost {miss_cost}: the cost is covered in "
        f"{coverage:.1%} and the paired difference in {paired_coverage:.1%} of {_SIMULATION_COUNT:,} simulations"
    )


def run_benchmark(fixtures: BenchmarkFixtures) -> Iterator[str]:
    """Yields the costs for each of `--rare_class_logits`, its class against the rest, and then the coverages."""
    for argument in fixtures.rare_class_logits:
        path, _, class_name = argument.rpartition(":")
        with np.load(path) as arrays:
            is_rare = arrays["classes"] == class_name
            logits = arrays["logits"].astype(np.float64)
            labels = is_rare[arrays["labels"]].astype(int)
        log_odds = special.logsumexp(logits[:, is_rare], axis=1) - special.logsumexp(logits[:, ~is_rare], axis=1)
        for miss_cost, fit_fraction in itertools.product(_MISS_COSTS, _FIT_FRACTIONS):
            yield f"{Path(path).stem}, {class_name}, {_compare_rules(log_odds, labels, miss_cost, fit_fraction)}"
    yield from itertools.starmap(_simulate_coverage, _SIMULATIONS)
