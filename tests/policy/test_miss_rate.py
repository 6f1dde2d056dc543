import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from tfrobust.core.class_values import ClassValues
from tfrobust.core.heads import HEADS
from tfrobust.policy.decision import decide
from tfrobust.policy.guarantee import CalibrationScores, Guarantee, fit_thresholds
from tfrobust.policy.miss_rate import fit_min_log_odds
from tfrobust.policy.rule_fitting import RuleObjective
from tfrobust.policy.scores import DecisionScores


@given(st.integers(299, 2000), st.floats(0.01, 0.5))
def test_threshold_is_the_highest_order_statistic_with_95_percent_confidence(image_count, max_miss_rate):
    """The miss rate at the r-th lowest of n scores follows Beta(r, n + 1 − r)."""
    log_odds = np.arange(-image_count, 0.0)
    rank = 1 + np.sum(log_odds < fit_min_log_odds(log_odds, np.ones(image_count, bool), max_miss_rate, 0.05))
    assert stats.beta.sf(max_miss_rate, rank, image_count + 1 - rank) <= 0.05 + 1e-12
    assert stats.beta.sf(max_miss_rate, rank + 1, image_count - rank) > 0.05 - 1e-12


def test_58_positives_are_too_few_for_5_percent():
    with pytest.raises(ValueError, match="58 positives are too few"):
        fit_min_log_odds(np.zeros(58), np.ones(58, bool), 0.05, 0.05)


@pytest.mark.parametrize("score", [-3000.0, 0.0, 3000.0])
def test_ties_with_the_threshold_are_flagged_despite_rounding(score):
    threshold = fit_min_log_odds(np.full(200, score, np.float32), np.arange(200) < 100, 0.05, 0.05)
    assert np.float32(threshold) < score - 1e-6 * (1 + abs(score))


@pytest.mark.parametrize(("negatives", "expected"), [([-4, -1], 0), ([-4, 3, 9], 3)])
def test_threshold_rises_above_zero_only_to_flag_fewer_negatives(negatives, expected):
    log_odds = np.append(np.full(59, 8.0), negatives)
    threshold = fit_min_log_odds(log_odds, np.arange(len(log_odds)) < 59, 0.05, 0.05)
    assert expected < threshold < expected + 1e-3


def simulate_logits(generator, image_count):
    """Returns calibrated logits and labels for three Gaussian classes with frequencies of 80%, 10% and 10%."""
    priors = [0.8, 0.1, 0.1]
    labels = generator.choice(3, image_count, p=priors)
    features = generator.standard_normal((image_count, 3)) + 2 * np.eye(3)[labels]
    return np.float32(2 * features + np.log(priors))[None], labels


def compute_scores(policy, logits, labels):
    decisions = decide(policy, HEADS["softmax"], logits, None, np)
    return DecisionScores.from_decisions(decisions, decisions["reason"] == 0, labels)


@pytest.mark.parametrize("max_error", [None, 0.05])
def test_all_bounds_hold_together_in_95_percent_of_trials(max_error):
    generator = np.random.default_rng(0)
    population = simulate_logits(generator, 30_000)
    guarantee = Guarantee(max_error=max_error, max_miss_rate=ClassValues((("1", 0.05), ("2", 0.1))))
    objective = RuleObjective(
        max_miss_rates={1: 0.05, 2: 0.1}, alpha=guarantee.alpha_per_guarantee, bounds_error=max_error is not None
    )
    violation_count = 0
    for _ in range(100):
        logits, labels = simulate_logits(generator, 3000)
        policy = objective.fit_policy(HEADS["softmax"], logits, labels, np.arange(600))
        scores = compute_scores(policy, logits, labels)
        splits = scores.take(slice(600)), scores.take(slice(600, None))
        thresholds = fit_thresholds(guarantee, CalibrationScores(*splits, 3, has_distance=False))
        scores = compute_scores(policy, *population)
        is_accepted = scores.is_accepted_by(thresholds)
        is_error = is_accepted & ~scores.is_correct
        assert is_accepted.mean() > 0.5
        violation_count += (
            is_error[scores.y_true == 1].mean() > 0.05
            or is_error[scores.y_true == 2].mean() > 0.1
            or is_error[is_accepted].mean() > (max_error or 1)
        )
    assert special.bdtrc(violation_count - 1, 100, 0.05) > 0.05


def test_significance_level_is_divided_among_all_bounds():
    max_miss_rate = ClassValues((("a", 0.05), ("b", 0.1)))
    assert Guarantee(max_error=None, max_miss_rate=max_miss_rate).alpha_per_guarantee == 0.025
    assert Guarantee(max_error=0.1, max_unknown_accepted=0.1, max_miss_rate=max_miss_rate).alpha_per_guarantee == 0.0125
