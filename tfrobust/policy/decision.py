"""The decision rule of an export: from logits and features to a label or an abstention.

Each function takes an array namespace `xp`: `numpy`, or `exporting.graph_ops` to build a graph. The rule that is
calibrated and the rule that is served are therefore the same code.
"""

from typing import Any

import numpy as np

from tfrobust.core.heads import Head
from tfrobust.core.policy import UNREACHABLE_THRESHOLD, AbstentionReason, DecisionRule, Policy
from tfrobust.metrics.ood import normalize_rows
from tfrobust.policy.costs import ClassCalibration, compute_expected_costs

_MAX_FLOAT = 1e38  # Masks a class in float32. Infinity would give NaN in a difference.


def predict_labels(head: Head, logits: Any, xp: Any) -> Any:
    """Returns the class `[N]` with the highest score, for `logits` `[S,N,K]`."""
    return xp.argmax(head.compute_class_scores(logits, xp), axis=1)


def _to_one_hot(label: Any, class_count: int, xp: Any) -> Any:
    return xp.expand_dims(label, 1) == np.arange(class_count)


def compute_log_odds(head: Head, logits: Any, xp: Any) -> Any:
    """Returns ln(p / (1 − p)) `[N,K]` for `logits` `[S,N,K]`. The values stay distinct where p rounds to 0 or 1.

    >>> from tfrobust.core.heads import HEADS
    >>> compute_log_odds(HEADS["softmax"], np.array([[[0, 200]]], np.float32), np).tolist()
    [[-200.0, 200.0]]
    """
    log_probabilities = head.compute_log_probabilities(logits, xp)
    is_top = _to_one_hot(xp.argmax(log_probabilities, axis=1), log_probabilities.shape[1], xp)
    others = xp.where(is_top, -_MAX_FLOAT, log_probabilities)
    # Only the top class can have p near 1, so its complement is summed from the other classes.
    maximum = xp.max(others, axis=1, keepdims=True)
    log_top_complement = maximum + xp.log(xp.sum(xp.exp(others - maximum), axis=1, keepdims=True))
    return log_probabilities - xp.where(is_top, log_top_complement, xp.log1p(-xp.exp(others)))


def compute_calibrated_log_probabilities(policy: Policy, head: Head, logits: Any, xp: Any) -> Any:
    """Returns the log probabilities `[N,K]` for `logits` `[S,N,K]`, with the temperature and biases of `policy`."""
    if policy.rule.class_biases is None:
        return head.compute_log_probabilities(logits / policy.temperature, xp)
    calibration = ClassCalibration(policy.temperature, policy.rule.class_biases.astype(np.float32))
    return calibration.apply(head.compute_log_probabilities(logits, xp), xp)


def apply_rule(rule: DecisionRule, head: Head, logits: Any, log_probabilities: Any, xp: Any) -> tuple[Any, Any]:
    """Returns the label `[N]` and the `AbstentionReason` code `[N]` of `rule`.

    Args:
        rule: The costs and thresholds.
        head: Converts `logits` to scores.
        logits: The model's outputs `[S,N,K]`.
        log_probabilities: Their `compute_calibrated_log_probabilities` `[N,K]`.
        xp: The array namespace.
    """
    probabilities = xp.exp(log_probabilities)
    if rule.costs is None:
        expected_costs = 1 - probabilities
        scores = head.compute_class_scores(logits, xp) if rule.class_biases is None else log_probabilities
    else:
        expected_costs = compute_expected_costs(probabilities, rule.costs.astype(np.float32), xp)
        scores = -expected_costs
    label = xp.argmax(scores, axis=1)
    reason = xp.zeros_like(label, dtype=np.int32)
    if rule.min_log_odds is not None:
        has_threshold = np.isfinite(rule.min_log_odds)
        if rule.requires_flag and not has_threshold.all():
            label = xp.argmax(xp.where(has_threshold, -_MAX_FLOAT, scores), axis=1)
        is_flagged = compute_log_odds(head, logits, xp) >= rule.min_log_odds.astype(np.float32)
        flag_count = xp.sum(xp.where(is_flagged, 1.0, 0.0), axis=1)
        label = xp.where(flag_count > 0, xp.argmax(xp.where(is_flagged, scores, -_MAX_FLOAT), axis=1), label)
        reason = xp.where(flag_count > 1, int(AbstentionReason.CONFLICTING_CLASSES), reason)
    if rule.abstain_cost is not None:
        label_cost = xp.sum(xp.where(_to_one_hot(label, scores.shape[1], xp), expected_costs, 0.0), axis=1)
        reason = xp.maximum(
            reason, xp.where(label_cost > rule.abstain_cost, int(AbstentionReason.HIGH_EXPECTED_COST), 0)
        )
    return label, reason


def compute_centroid_distance(policy: Policy, features: Any, xp: Any) -> Any:
    """Returns the cosine distance `[N]` from each row of `features` `[N,D]` to the nearest of `policy.centroids`."""
    assert policy.centroids is not None
    embeddings = normalize_rows(features, xp)
    if policy.axes is not None:
        embeddings = xp.matmul(embeddings, policy.axes.T)
    return 1 - xp.max(xp.matmul(embeddings, policy.centroids.T), axis=1)


def compute_abstention_reasons(policy: Policy, label: Any, confidence: Any, distance: Any, xp: Any) -> Any:
    """Returns the `AbstentionReason` code `[N]` for each `label`, `confidence` and `distance`. 0 means accepted.

    >>> policy = Policy(min_confidence=np.array([0.8, UNREACHABLE_THRESHOLD]))
    >>> compute_abstention_reasons(policy, np.array([0, 0, 1]), np.array([0.9, 0.7, 1.0]), np.zeros(3), np).tolist()
    [0, 1, 2]
    """
    threshold = np.asarray(policy.min_confidence, np.float32)
    below_threshold_reason = np.where(
        threshold < UNREACHABLE_THRESHOLD, AbstentionReason.LOW_CONFIDENCE, AbstentionReason.CLASS_NOT_PROMISED
    ).astype(np.int32)
    if threshold.ndim:
        threshold = xp.take(threshold, label)
        below_threshold_reason = xp.take(below_threshold_reason, label)
    reason = xp.where(confidence >= threshold, int(AbstentionReason.ACCEPTED), below_threshold_reason)
    if policy.max_distance == np.inf:
        return reason
    return xp.where(distance <= policy.max_distance, reason, int(AbstentionReason.UNFAMILIAR))


def compute_prediction_sets(min_log_probability: Any, label: Any, log_probabilities: Any, xp: Any) -> Any:
    """Returns the mask `[N,K]` of `label` `[N]` and the classes whose `log_probabilities` reach their threshold."""
    is_label = _to_one_hot(label, log_probabilities.shape[1], xp)
    return is_label | (log_probabilities >= np.asarray(min_log_probability, np.float32))


def decide(policy: Policy, head: Head, logits: Any, features: Any, xp: Any) -> dict[str, Any]:
    """Applies `policy` to a model's outputs.

    Args:
        policy: Temperature, decision rule, thresholds and centroids.
        head: Converts `logits` to scores, confidences and probabilities.
        logits: `[S,N,K]`, for S Monte Carlo samples.
        features: `[N,D]`. May be None if `policy` has no centroids.
        xp: The array namespace.

    Returns:
        `label`, `confidence`, `distance` and the `reason` code, all `[N]`; `probabilities` `[N,K]`; and, if `policy`
        has prediction sets, their mask `plausible` `[N,K]`, which includes `label`.
    """
    log_probabilities = compute_calibrated_log_probabilities(policy, head, logits, xp)
    probabilities = xp.exp(log_probabilities)
    label, rule_reason = apply_rule(policy.rule, head, logits, log_probabilities, xp)
    class_confidences = (
        head.compute_mean_confidences(logits / policy.temperature, xp)
        if policy.rule.class_biases is None
        else probabilities
    )
    is_predicted = _to_one_hot(label, class_confidences.shape[1], xp)
    confidence = xp.sum(xp.where(is_predicted, class_confidences, 0.0), axis=1)
    distance = (
        xp.zeros_like(confidence) if policy.centroids is None else compute_centroid_distance(policy, features, xp)
    )
    reason = xp.maximum(rule_reason, compute_abstention_reasons(policy, label, confidence, distance, xp))
    is_finite = xp.sum(xp.abs(logits), axis=(0, 2)) < np.inf
    outputs = {
        "label": label,
        "probabilities": probabilities,
        "confidence": confidence,
        "distance": distance,
        "reason": xp.where(is_finite, reason, int(AbstentionReason.NOT_FINITE)),
    }
    if policy.min_log_probability is not None:
        outputs["plausible"] = compute_prediction_sets(policy.min_log_probability, label, log_probabilities, xp)
    return outputs
