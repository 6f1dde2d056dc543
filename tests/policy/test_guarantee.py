import dataclasses

import numpy as np
import pytest

from tests.policy.simulated import compute_true_risk, simulate_calibration_scores
from tfrobust.core.policy import UNREACHABLE_THRESHOLD
from tfrobust.policy.guarantee import CalibrationScores, Guarantee, fit_thresholds
from tfrobust.policy.scores import DecisionScores


def get_class_error_rate(confidence, label):
    """Class 0 has no errors, class 1 has errors at low confidence, and class 2 has a constant 20%."""
    return np.choose(label, [0, 0.3 * (1 - confidence) ** 2, 0.2])


def simulate_ood_scores(generator, image_count, min_distance=0.4):
    """Confidences are uniform in [0, 1], and distances in [`min_distance`, `min_distance` + 0.5]."""
    labels = np.zeros(image_count, int)
    return DecisionScores(
        labels, generator.random(image_count, np.float32), min_distance + generator.random(image_count) / 2, labels - 1
    )


def test_per_class_guarantee_holds_and_rejects_infeasible_class():
    generator = np.random.default_rng(0)
    guarantee = Guarantee(max_error=0.05, per_class=True)
    simulations = (simulate_calibration_scores(generator, 6000, get_class_error_rate, 3) for _ in range(100))
    thresholds = np.array([fit_thresholds(guarantee, scores).min_confidence for scores in simulations])
    assert (thresholds[:, 0] == 0).all()
    assert (thresholds[:, 2] == UNREACHABLE_THRESHOLD).all()
    assert np.median(thresholds[:, 1]) < 0.45
    risks = [
        0 if threshold == UNREACHABLE_THRESHOLD else compute_true_risk(get_class_error_rate, threshold, 1)
        for threshold in thresholds[:, 1]
    ]
    assert np.mean(np.array(risks) <= 0.05) >= 0.95


def test_untestable_classes_take_no_alpha():
    label = np.r_[np.zeros(299, int), np.arange(1, 100)]
    correct_scores = DecisionScores(label, np.ones(len(label), np.float32), np.zeros(len(label)), label)
    scores = CalibrationScores(correct_scores, correct_scores, 100, has_distance=False)
    policy = fit_thresholds(Guarantee(max_error=0.01, per_class=True), scores)
    assert policy.min_confidence.tolist() == [0] + [UNREACHABLE_THRESHOLD] * 99


def test_ood_guarantee_holds_for_each_set_and_uses_distance():
    generator = np.random.default_rng(0)
    guarantee = Guarantee(max_error=0.05, max_unknown_accepted=0.05)
    ood_acceptance_rates = []
    acceptance_rates = []
    for _ in range(100):
        ood_sets = [simulate_ood_scores(generator, 1000, 0.9), simulate_ood_scores(generator, 1000)]
        policy = fit_thresholds(
            guarantee,
            simulate_calibration_scores(generator, 2000, lambda *_: 0, 1, ood_sets, has_distance=True),
        )
        ood_acceptance_rates.append(max(0, policy.max_distance - 0.4) * 2 * (1 - policy.min_confidence))
        acceptance_rates.append(policy.max_distance * 2 * (1 - policy.min_confidence))
    assert np.mean(np.array(ood_acceptance_rates) <= 0.05) >= 0.95
    assert np.median(acceptance_rates) > 0.7  # The default distance threshold would give an acceptance rate of 0.25.


def test_ood_guarantee_needs_min_image_count():
    generator = np.random.default_rng(0)
    guarantee = Guarantee(max_error=0.05, max_unknown_accepted=0.05)
    scores = simulate_calibration_scores(generator, 9000, lambda *_: 0)
    too_few, enough = (
        dataclasses.replace(scores, ood_sets=[simulate_ood_scores(generator, image_count)]) for image_count in (71, 72)
    )
    assert fit_thresholds(guarantee, too_few) is None
    policy = fit_thresholds(dataclasses.replace(guarantee, max_error=0.5), enough)
    assert policy.min_confidence > enough.ood_sets[0].confidence.max()


def test_distance_threshold_is_known_share_quantile():
    scores = simulate_calibration_scores(np.random.default_rng(0), 20_000, lambda *_: 0, has_distance=True)
    policy = fit_thresholds(Guarantee(max_error=0.01, known_share=0.9), scores)
    assert policy.max_distance == pytest.approx(0.45, abs=0.01)
