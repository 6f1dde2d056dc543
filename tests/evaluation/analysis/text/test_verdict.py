"""The sentences of the verdict."""

import dataclasses

import numpy as np
import pytest

from tests.evaluation.analysis.synthetic import build_model_with_errors, run_clean_check
from tfrobust.core.results import Estimate, ValidityIssue
from tfrobust.evaluation.analysis.comparison import SharedValues
from tfrobust.evaluation.analysis.text.verdict import Verdict

LABELS = np.arange(200) % 4
# The first has 95% accuracy and the second 85%, but the second has the lower NLL.
MODELS = {
    "overconfident": build_model_with_errors(LABELS, slice(10), 4, 20),
    "calibrated": build_model_with_errors(LABELS, slice(30), 4),
}


def create_verdict(analysis, **ranking_changes):
    ranking = dataclasses.replace(analysis.ranking, **ranking_changes)
    return Verdict(models=analysis.models, ranking=ranking, candidates=ranking.order)


def test_best_model_that_fails_the_gate_is_not_shipped():
    sentences = run_clean_check(MODELS, LABELS, require="nll<=0.8").data["verdict"]
    assert sentences[0] == "overconfident ranks first but fails the requirements."
    assert "Ship overconfident." not in sentences
    assert "The best model that meets them is calibrated." in sentences


def test_accuracy_trade_off_states_the_break_even_fraction():
    sentences = create_verdict(run_clean_check(MODELS, LABELS, rank_by="nll").analysis, break_even=0.2).list_sentences()
    assert "Trade-off: overconfident has significantly better accuracy, 95.0% against 85.0%." in sentences
    assert "calibrated makes fewer errors than overconfident once more than 20.0% of inputs are corrupted." in sentences


def test_ranking_on_shared_images_states_their_count_and_values():
    shared_values = SharedValues(1200, {"overconfident": 0.9, "calibrated": 0.8})
    sentences = create_verdict(run_clean_check(MODELS, LABELS).analysis, shared_values=shared_values).list_sentences()
    assert sentences[-1].endswith("On the 1,200 that all share, overconfident has 90.0% and calibrated has 80.0%.")


def test_large_tie_has_a_short_headline():
    models = {str(index): build_model_with_errors(LABELS, [index], 4) for index in range(6)}
    assert run_clean_check(models, LABELS).data["verdict"][0] == "It is a tie between 6 models."


def test_invalid_metric_of_many_models_does_not_call_them_untrusted():
    analysis = run_clean_check({name: build_model_with_errors(LABELS, slice(10), 4) for name in "abc"}, LABELS).analysis
    for model in analysis.models.values():
        model.validity_issues.append(ValidityIssue("hidden_gradients", "no gradient", ("nll",)))
    assert create_verdict(analysis).list_sentences()[-2:] == [
        "a cannot be ranked or gated on nll: no gradient.",
        "The same kind of issue applies to b, c.",
    ]


@pytest.mark.parametrize(
    ("nakajima_order", "expected"),
    [
        ("abc", "gives the same order as the ranking."),
        ("acb", "also selects a, but orders the other models differently."),
        ("cab", "disagrees with the ranking: it selects c."),
    ],
)
def test_nakajimas_rule_is_compared_with_the_ranking(nakajima_order, expected):
    models = {name: build_model_with_errors(LABELS, slice(10 * index), 4) for index, name in enumerate("abc")}
    verdict = create_verdict(run_clean_check(models, LABELS).analysis, nakajima_order=list(nakajima_order))
    assert verdict.compare_with_nakajima_rule()[0].endswith(expected)


@pytest.mark.parametrize(
    ("key", "change", "expected"),
    [
        ("accuracy", Estimate(0.02, 0.01, 0.03), 1),
        ("accuracy", Estimate(-0.02, -0.03, -0.01), -1),
        ("accuracy", Estimate(0.01, 0.0, 0.02), 0),
        ("nll", Estimate(0.02, 0.01, 0.03), -1),
    ],
)
def test_change_is_significant_if_its_interval_excludes_zero(key, change, expected):
    model = run_clean_check(MODELS, LABELS).analysis.models["calibrated"]
    assert dataclasses.replace(model, changes={key: change}).get_significant_change_sign(key) == expected
