"""Ranking, ties and trade-offs, and their false positive rates."""

import numpy as np
import pytest

from tests.evaluation.analysis.synthetic import make_comparison, make_model_result
from tfrobust.core.results import ValidityIssue
from tfrobust.evaluation.analysis.comparison import Comparison
from tfrobust.evaluation.analysis.ranking import rank_models

ROWS = np.arange(1000)


def rank_synthetic(key="accuracy", **models):
    return rank_models(make_comparison(**models), key)


def test_ties_use_paired_tests():
    assert rank_synthetic(a={"accuracy": ROWS < 700}, b={"accuracy": ROWS < 715}).ties == []
    ranking = rank_synthetic(a={"accuracy": ROWS < 700}, b={"accuracy": ROWS >= 285}, c={"accuracy": ROWS < 350})
    assert ranking.order == ["b", "a", "c"]
    assert ranking.ties == [["b", "a"]]


def test_tie_can_skip_a_significantly_worse_model():
    ranking = rank_synthetic(
        best={"accuracy": ROWS < 715}, correlated={"accuracy": ROWS < 705}, uncorrelated={"accuracy": ROWS >= 300}
    )
    assert ranking.order == ["best", "correlated", "uncorrelated"]
    assert ranking.ties == [["best", "uncorrelated"]]


@pytest.mark.parametrize(("difference_count", "is_tied"), [(4, True), (5, True), (6, False)])
def test_few_differing_images_follow_the_exact_test(difference_count, is_tied):
    assert bool(rank_synthetic(a={"accuracy": ROWS >= 0}, b={"accuracy": difference_count <= ROWS}).ties) == is_tied


def test_far_worse_models_do_not_mask_a_significant_lead():
    poor_models = {f"poor {number}": {"accuracy": ROWS < 500} for number in range(20)}
    assert rank_synthetic(a={"accuracy": ROWS >= 0}, b={"accuracy": ROWS >= 6}, **poor_models).ties == [
        list(poor_models)
    ]


def test_ranking_by_nll_is_ascending_and_finds_the_accuracy_trade_off():
    values = np.linspace(0.9, 1.1, 50)
    ranking = rank_synthetic(
        "nll", a={"nll": values, "accuracy": values / 2}, b={"nll": values / 2, "accuracy": values / 3}
    )
    assert ranking.best_model == "b"
    assert ranking.trade_offs == {"accuracy": "a"}
    assert ranking.break_even is None


def test_break_even_fraction_equalizes_error_rates():
    accurate = {"accuracy": ROWS < 950, "corruption_accuracy": ROWS < 600}
    robust = {"accuracy": ROWS < 930, "corruption_accuracy": ROWS < 680}
    assert rank_synthetic("corruption_accuracy", accurate=accurate, robust=robust).break_even == pytest.approx(
        20 / (20 + 80)
    )


def test_nakajimas_rule_breaks_ties_by_confidence_and_skips_a_meaningless_index():
    values = {"a": (0.2, 0.99), "b": (0.1, 0.8), "c": (0.1, 0.9), "pooled": (0.001, 0.9)}
    models = [
        make_model_result(name, coverage_cv=[cv] * 2, mean_confidence=[p] * 2) for name, (cv, p) in values.items()
    ]
    models[-1].results["coverage"].details["coverage"] = {"meaningless": True}
    assert rank_models(Comparison(models), "accuracy").nakajima_order == ["c", "b", "a"]
    assert rank_models(Comparison(models), "coverage_cv").order[-1] == "pooled"


def test_models_measured_on_different_images_are_ranked_on_shared_ones():
    """The first 200 images are hard, and only one model was measured on them."""
    complete = {"accuracy": ROWS >= 220}
    partial = {"accuracy": ROWS[:199:-1] >= 240, "ids": ROWS[:199:-1]}
    ranking = rank_synthetic(complete=complete, partial=partial)
    assert ranking.order == ["complete", "partial"]
    assert ranking.ties == []
    assert ranking.shared_values.image_count == 800
    assert ranking.shared_values.values == {"complete": 780 / 800, "partial": 760 / 800}


def test_l2_radii_are_compared_per_pixel():
    radii = np.random.default_rng(0).gamma(4, size=64)
    big = {"radius_l2": 4.04 * radii, "shape": (112, 112, 1)}
    better = {"radius_l2": 1.5 * radii}
    assert rank_synthetic("radius_l2", small={"radius_l2": radii}, big=big).ties == [["big", "small"]]
    assert rank_synthetic("radius_l2", big=big, better=better).order == ["better", "big"]
    assert rank_synthetic(small={"radius_l2": radii}, big=big).trade_offs == {}


def test_gradient_masking_invalidates_only_gradient_based_metrics():
    radii = np.linspace(1, 2, 1000)
    issue = ValidityIssue("hidden_gradients", "no gradient", ("radius_l2",))
    plain = {"radius_l2": radii, "accuracy": ROWS < 900}
    masked = {"radius_l2": 5 * radii, "validity_issues": (issue,)}
    assert rank_synthetic("radius_l2", masked=masked, plain=plain).order == ["plain", "masked"]
    assert rank_synthetic(masked=masked, plain=plain).best_model == "masked"
    assert rank_synthetic(masked=masked | {"accuracy": ROWS < 800}, plain=plain).trade_offs == {}


@pytest.mark.parametrize(("model_count", "run_count"), [(2, 600), (10, 250), (50, 40)])
def test_false_positive_rate_for_equal_models_is_about_5_percent(model_count, run_count):
    rng = np.random.default_rng(0)
    is_separated = []
    has_trade_off = []
    for _ in range(run_count):
        success_probabilities = {"corruption_accuracy": rng.beta(1.6, 0.4, 1000), "accuracy": rng.beta(1.9, 0.1, 1000)}
        models = {
            str(index): {key: rng.random(1000) < p for key, p in success_probabilities.items()}
            for index in range(model_count)
        }
        ranking = rank_synthetic("corruption_accuracy", **models)
        is_separated.append(ranking.ties != [ranking.order])
        has_trade_off.append(bool(ranking.trade_offs))
    assert np.mean(is_separated) <= 0.06
    assert np.mean(has_trade_off) <= 0.05
