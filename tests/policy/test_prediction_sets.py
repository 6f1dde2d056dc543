import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin

from tfrobust.policy.prediction_sets import (
    compute_coverage_bound,
    fit_class_min_log_probabilities,
    fit_min_probability,
    get_min_calibration_count,
)


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    """A classifier whose inputs are its probabilities."""

    def fit(self, x, y):
        self.classes_ = np.arange(x.shape[1])
        return self

    def predict_proba(self, x):
        return x

    def predict(self, x):
        return x.argmax(axis=1)


@pytest.mark.parametrize(("image_count", "coverage"), [(1000, 0.9), (333, 0.95), (99, 0.8), (2500, 0.99), (960, 0.95)])
def test_sets_match_mapie(image_count, coverage):
    generator = np.random.default_rng(image_count)
    logits = 2 * generator.standard_normal((image_count + 2000, 6))
    probabilities = special.softmax(logits, axis=1)
    labels = np.argmax(logits + generator.gumbel(size=logits.shape), axis=1)
    mapie = SplitConformalClassifier(
        IdentityClassifier().fit(probabilities, labels), confidence_level=coverage, conformity_score="lac"
    )
    expected_sets = mapie.conformalize(probabilities[:image_count], labels[:image_count]).predict_set(
        probabilities[image_count:]
    )[1][..., 0]
    assert (
        (
            probabilities[image_count:]
            >= fit_min_probability(probabilities[np.arange(image_count), labels[:image_count]], coverage)
        )
        == expected_sets
    ).all()


def test_marginal_coverage_and_its_confidence_bound():
    """The label's probability is uniform, so the threshold t has coverage 1 − t."""
    coverages = np.array([1 - fit_min_probability(row, 0.9) for row in np.random.default_rng(0).random((4000, 199))])
    assert coverages.mean() == pytest.approx(0.9, abs=0.001)
    assert np.mean(coverages >= compute_coverage_bound(199, 0.9, 0.05)) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize(("coverage", "min_count"), [(0.9, 9), (0.99, 99), (0.93, 14)])
def test_min_calibration_count_selects_lowest_probability(coverage, min_count):
    assert get_min_calibration_count(coverage) == min_count
    assert fit_min_probability(np.linspace(0.1, 1, min_count), coverage) == 0.1


def test_class_thresholds_are_class_quantiles_capped_at_the_pooled_quantile():
    """At 90%, the quantiles are the 2nd lowest of the 19 scores of class 1, and the 12th lowest of all 123."""
    labels = np.repeat([0, 1, 2], [99, 19, 5])
    scores = np.concatenate([np.linspace(-1, 0, 99), np.arange(-30, -11), np.full(5, -50)])
    thresholds = fit_class_min_log_probabilities(np.tile(scores[:, None], 4), labels, 0.9)
    assert thresholds == pytest.approx([-24, -29, -24, -24], abs=1e-3)
