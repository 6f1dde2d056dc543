"""Evaluates the claims on synthetic results that agree with the paper (`sign` 1) or contradict it (`sign` -1)."""

import itertools

import pandas as pd
import pytest

from tfrobust.experiments.nakajima_findings import evaluate_claims

PRELIMINARY_CLAIM_COUNT = 7
APPLICATION_CLAIM_COUNT = 4


def make_preliminary_table(sign):
    rows = [
        {
            "trainer": "half_frozen" if is_faulty else "sound",
            "width": 32 * 2**width_index,
            "accuracy": 0.9 + sign * 0.01 * width_index - is_faulty * (0.005 if sign > 0 else 0.05),
            "coverage_mean": 0.5 - sign * (0.05 * width_index + 0.1 * is_faulty),
            "coverage_cv": 0.3 + sign * 0.05 * width_index * (1 if is_faulty else -1),
            "mean_confidence": 0.9,
            "confidence_at_0.1": 0.9 + sign * 0.01 * is_faulty,
            "confidence_at_0.5": 0.6 - sign * 0.1 * is_faulty,
        }
        for width_index, is_faulty in itertools.product(range(3), (False, True))
    ]
    return pd.DataFrame(rows)


def make_application_table(sign, dataset="first"):
    trainer_effects = {"sound": 0, "half_frozen": 0.1, "keras": -0.1}
    optimizer_effects = {"sgd": 0, "adam": 0.05}
    rows = [
        {
            "trainer": trainer,
            "optimizer": optimizer,
            "dataset": dataset,
            "network": "cnn1",
            "accuracy": 0.8 + sign * optimizer_effects[optimizer],
            "coverage_cv": 0.3 + sign * (optimizer_effects[optimizer] + trainer_effects[trainer]),
            "mean_confidence": 0.9,
        }
        for trainer, optimizer in itertools.product(trainer_effects, optimizer_effects)
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("sign", [1, -1])
def test_all_claims_hold_or_none(sign):
    claims = evaluate_claims(make_preliminary_table(sign), make_application_table(sign))
    assert [claim.holds for claim in claims] == [sign > 0] * (PRELIMINARY_CLAIM_COUNT + APPLICATION_CLAIM_COUNT)


def test_one_non_monotonic_width_fails_only_its_claim():
    preliminary = make_preliminary_table(1)
    preliminary.loc[4, "coverage_cv"] = 0.26
    claims = evaluate_claims(preliminary, make_application_table(1))
    failed_statements = [claim.statement for claim in claims if not claim.holds]
    assert failed_statements == ["σ/μ decreases with width under fault-free training"]


def test_application_claims_are_evaluated_for_each_dataset():
    application = pd.concat([make_application_table(1, "first"), make_application_table(-1, "second")])
    claims = evaluate_claims(make_preliminary_table(1), application)[PRELIMINARY_CLAIM_COUNT:]
    expected = [("On first", True)] * APPLICATION_CLAIM_COUNT + [("On second", False)] * APPLICATION_CLAIM_COUNT
    assert [(claim.statement.partition(",")[0], claim.holds) for claim in claims] == expected


def test_claim_does_not_hold_on_a_dataset_where_all_its_runs_failed():
    second = make_application_table(1, "second").query("trainer != 'half_frozen'")
    claims = evaluate_claims(make_preliminary_table(1), pd.concat([make_application_table(1), second]))
    [failed_claim] = [claim for claim in claims if not claim.holds]
    assert failed_claim.statement == "On second, a CNN has a higher σ/μ with a fault (half_frozen)"
    assert failed_claim.result == "no successful runs to compare"
