"""The fields of an `ExportRecord` that describe its decision rule and its prediction sets."""

import dataclasses
import math

import numpy as np

from tfrobust.core.export_record import ExportRecord
from tfrobust.core.policy import Policy
from tfrobust.exporting.scoring import ScoringResult
from tfrobust.policy.decision import compute_prediction_sets
from tfrobust.policy.prediction_sets import compute_coverage_bound, fit_min_log_probability
from tfrobust.policy.rule_fitting import RuleObjective


def add_rule(record: ExportRecord, result: ScoringResult, policy: Policy, objective: RuleObjective) -> ExportRecord:
    """Returns `record` with `objective`, the rule of `policy`, and their results on the testing split."""
    rule = policy.rule
    testing = result.scores.testing
    is_accepted = testing.is_accepted_by(policy)
    if rule.min_log_odds is not None:
        names = {label: record.classes[label].name for label in objective.max_miss_rates}
        is_flagged = ~is_accepted | np.isin(testing.y_pred, list(names))
        is_positive = np.isin(testing.y_true, list(names))
        record = dataclasses.replace(
            record,
            max_miss_rate={name: objective.max_miss_rates[label] for label, name in names.items()},
            min_log_odds={name: float(rule.min_log_odds[label]) for label, name in names.items()},
            flagged_share=None if is_positive.all() else float(is_flagged[~is_positive].mean()),
        )
    if rule.class_biases is None:
        return record
    return dataclasses.replace(
        record,
        costs=None if rule.costs is None else rule.costs.tolist(),
        class_biases=rule.class_biases.tolist(),
        abstain_cost=rule.abstain_cost,
        expected_cost=objective.compute_mean_cost(testing, is_accepted),
    )


def add_prediction_sets(
    record: ExportRecord, result: ScoringResult, policy: Policy, coverage: float, alpha: float
) -> ExportRecord:
    """Returns `record` with the prediction sets of `policy`, and the bound on their `coverage` at the level `alpha`."""
    testing = result.scores.testing
    label_indices = np.arange(len(testing)), testing.y_true
    sets = compute_prediction_sets(policy.min_log_probability, testing.y_pred, result.log_probabilities, np)
    covered_counts = np.bincount(testing.y_true[sets[label_indices]], minlength=len(record.classes)).tolist()
    pooled_threshold = fit_min_log_probability(result.log_probabilities[label_indices], coverage)
    return dataclasses.replace(
        record,
        classes=[
            dataclasses.replace(counts, covered=covered_count)
            for counts, covered_count in zip(record.classes, covered_counts, strict=True)
        ],
        set_coverage=coverage,
        set_coverage_low=compute_coverage_bound(len(testing), coverage, alpha),
        min_probability=math.exp(pooled_threshold),
        min_log_probability=pooled_threshold,
        class_min_log_probability=np.asarray(policy.min_log_probability).tolist(),
        mean_set_size=float(sets.sum(axis=1).mean()),
    )
