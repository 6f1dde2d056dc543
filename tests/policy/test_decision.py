import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tfrobust.core.heads import HEADS
from tfrobust.core.policy import UNREACHABLE_THRESHOLD, AbstentionReason, DecisionRule, Policy
from tfrobust.exporting import graph_ops
from tfrobust.policy.decision import compute_log_odds, decide

POLICY = Policy(
    temperature=2.0,
    min_confidence=np.array([0.6, 0.6, UNREACHABLE_THRESHOLD]),
    centroids=np.float32([[0.6, -0.8], [0.8, 0.6]]),
    axes=np.float32([[0.6, 0.8], [-0.8, 0.6]]),
    max_distance=0.1,
    min_log_probability=float(np.log(0.2)),
)
COSTS = np.array([[0, 1, 2], [20, 0, 5], [1, 3, 0]])
BIASES = np.array([1.0, -1.0, 0.5])
RULES = [
    DecisionRule(),
    DecisionRule(class_biases=BIASES, costs=COSTS, abstain_cost=0.7, min_log_odds=np.array([np.inf, -2, -1])),
    DecisionRule(min_log_odds=np.array([np.inf, 2, -1]), requires_flag=True),
]


def decide_probabilities(rule, probabilities):
    """Returns the label of each row of `probabilities`, or the reason for an abstention."""
    outputs = decide(Policy(rule=rule), HEADS["softmax"], np.log(np.float32([probabilities])), None, np)
    return [
        AbstentionReason(code).text or label for label, code in zip(outputs["label"], outputs["reason"], strict=True)
    ]


@pytest.mark.parametrize("xp", [np, graph_ops])
def test_outputs_and_abstention_reasons(xp):
    logits = np.float32([[4, 0, 0], [0, 1, 0], [0, 0, 9], [9, 0, 0], [np.nan, 0, 0]])
    features = np.float32([[3, 0], [0, 2], [1, 0], [3, 4], [1, 0]])
    outputs = decide(POLICY, HEADS["softmax"], logits[None], features, xp)
    outputs = {name: np.asarray(values) for name, values in outputs.items()}
    probabilities = special.softmax(logits[:4] / 2, axis=1)
    reasons = ["", "low_confidence", "class_not_promised", "unfamiliar", "not_finite"]
    assert [AbstentionReason(code).text for code in outputs["reason"]] == reasons
    assert outputs["label"][:4].tolist() == [0, 1, 2, 0]
    assert outputs["distance"] == pytest.approx([0, 0, 0, 0.2, 0], abs=1e-6)
    assert outputs["probabilities"][:4] == pytest.approx(probabilities)
    assert outputs["confidence"][:4] == pytest.approx(probabilities.max(axis=1))
    assert (outputs["plausible"][:4] == (probabilities >= 0.2)).all()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("sample_count", [1, 3])
@pytest.mark.parametrize("rule", RULES)
def test_numpy_and_graph_agree_for_every_head(head, sample_count, rule):
    policy = dataclasses.replace(POLICY, rule=rule)
    generator = np.random.default_rng(0)
    logits = 4 * generator.standard_normal((sample_count, 50, 3 + HEADS[head].extra_logit_count), np.float32)
    features = generator.random((50, 2), np.float32)
    graph_outputs = decide(policy, HEADS[head], tf.constant(logits), tf.constant(features), graph_ops)
    for name, values in decide(policy, HEADS[head], logits, features, np).items():
        assert np.asarray(graph_outputs[name], float) == pytest.approx(values.astype(float), abs=1e-5)


def test_label_minimizes_the_expected_cost_of_calibrated_probabilities():
    logits = 3 * np.random.default_rng(0).standard_normal((500, 3), np.float32)
    policy = Policy(temperature=2.0, rule=DecisionRule(class_biases=BIASES, costs=COSTS, abstain_cost=0.7))
    outputs = decide(policy, HEADS["softmax"], logits[None], None, np)
    probabilities = special.softmax(logits / 2 + BIASES, axis=1)
    expected_costs = np.einsum("nj,jk->nk", probabilities, COSTS)
    assert outputs["probabilities"] == pytest.approx(probabilities, abs=1e-6)
    assert (outputs["label"] == expected_costs.argmin(axis=1)).all()
    assert outputs["confidence"] == pytest.approx(probabilities[np.arange(500), outputs["label"]], abs=1e-6)
    assert (outputs["reason"] == AbstentionReason.HIGH_EXPECTED_COST * (expected_costs.min(axis=1) > 0.7)).all()


def test_abstain_cost_without_costs_is_a_threshold_on_the_error_probability():
    rule = DecisionRule(abstain_cost=0.2)
    assert decide_probabilities(rule, [[0.81, 0.19], [0.79, 0.21], [0.1, 0.9]]) == [0, "high_expected_cost", 1]


def test_flag_overrides_the_argmax_and_two_flags_abstain():
    rule = DecisionRule(min_log_odds=special.logit([1, 0.1, 0.2]))
    probabilities = [[0.8, 0.05, 0.15], [0.8, 0.15, 0.05], [0.1, 0.05, 0.85], [0.5, 0.2, 0.3]]
    assert decide_probabilities(rule, probabilities) == [0, 1, 2, "conflicting_classes"]


@pytest.mark.parametrize(
    ("thresholds", "requires_flag", "expected"), [([1, 0.9], True, 0), ([1, 0.9], False, 1), ([0.9, 0.9], True, 1)]
)
def test_most_probable_class_without_a_flag(thresholds, requires_flag, expected):
    rule = DecisionRule(min_log_odds=special.logit(thresholds), requires_flag=requires_flag)
    assert decide_probabilities(rule, [[0.2, 0.8]]) == [expected]


@pytest.mark.parametrize("scale", [0, 1, 1000])
def test_log_odds_do_not_saturate(scale):
    logits = scale * np.random.default_rng(0).standard_normal((100, 4), np.float32)
    others = np.where(np.eye(4, dtype=bool), -np.inf, logits[:, None].astype(float))
    expected = logits - special.logsumexp(others, axis=2)
    assert compute_log_odds(HEADS["softmax"], logits[None], np) == pytest.approx(expected, rel=1e-6, abs=2e-6)


def test_prediction_set_contains_the_label():
    policy = Policy(min_log_probability=np.log([0.9, 0.05, 0.9]))
    outputs = decide(policy, HEADS["softmax"], np.log([[[0.6, 0.1, 0.3], [0.39, 0.01, 0.6]]]), None, np)
    assert outputs["plausible"].tolist() == [[True, True, False], [False, False, True]]
