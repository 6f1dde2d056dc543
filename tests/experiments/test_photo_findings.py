"""Evaluates the rankings and claims on synthetic results with known verdicts."""

import numpy as np
import pytest

from tfrobust.experiments.photo_findings import RANKING_METRICS, compute_mean_difference, evaluate_claims, rank_variants
from tfrobust.experiments.photos import compute_head_metrics
from tfrobust.metrics.predictions import Predictions

HEADS = ("softmax", "sigmoid")


def make_runs(seed_offsets=(0, 0, 0), resample_offset=0.001, **metrics):
    """Returns a run for each of `seed_offsets`, which is added to all `metrics`. A metric defaults to 0.5."""
    values = dict.fromkeys(RANKING_METRICS, 0.5) | metrics
    return [
        {
            "metrics": {key: value + offset for key, value in values.items()},
            "resampled": {
                key: [value + offset - resample_offset, value + offset + resample_offset]
                for key, value in values.items()
            },
        }
        for offset in seed_offsets
    ]


def make_correct_prediction(confidence):
    return Predictions(np.array([0]), np.array([0]), np.array([confidence]), *np.zeros((2, 1)))


def test_standard_error_sums_seed_variance_and_paired_bootstrap_variance():
    runs = {"a": make_runs((-0.03, 0, 0.03), 0.05, ece=0.6), "b": make_runs(resample_offset=0.04)}
    difference, standard_error = compute_mean_difference(runs, "a", "b", "ece")
    assert difference == pytest.approx(0.1)
    assert standard_error == pytest.approx(np.sqrt(0.03**2 / 3 + 2 * 0.01**2))


def test_best_variant_ties_only_with_insignificant_differences():
    runs = {
        "detector": make_runs(unknown_auroc=0.9),
        "noisy": make_runs((-0.1, 0, 0.1), ece=0.45),
        "calibrated": make_runs(ece=0.4),
    }
    ece_ranking, *_, ood_ranking = rank_variants(runs)
    assert ece_ranking.best == "calibrated"
    assert ece_ranking.tied == ["noisy"]
    assert ood_ranking.best == "detector"
    assert ood_ranking.tied == []


@pytest.mark.parametrize(("effect", "expected"), [(0.1, True), (-0.1, False), (0.001, False)])
def test_claim_holds_only_for_a_significant_effect_in_its_direction(effect, expected):
    runs = {head: make_runs(resample_offset=0.01) for head in HEADS}
    runs |= {f"{head}_smoothed": make_runs(ece=0.5 + effect) for head in HEADS}
    runs |= {f"sparse_vd_{head}": make_runs(ece=0.5 - effect, corrupted_ece=0.5 - effect) for head in HEADS}
    runs |= {"evidential": make_runs(unknown_auroc=0.5 + effect), "abstain": make_runs(aurc=0.5 - effect)}
    hidden_layer_runs = [
        {"coverage_cv": index, "accuracy": 0.9, "corrupted_accuracy": 0.5 - effect * index / 10 + 0.01 * (index % 2)}
        for index in range(20)
    ]
    assert [claim.holds for claim in evaluate_claims(runs, hidden_layer_runs)] == [expected] * 7


def test_prediction_for_an_ood_image_counts_as_an_error():
    metrics = compute_head_metrics(make_correct_prediction(0.8), make_correct_prediction(0.7), np.array([0.9, 0.6]))
    assert metrics["aurc"] == pytest.approx((1 + 1 / 2 + 1 / 3 + 2 / 4) / 4)
    assert metrics["unknown_auroc"] == 0.5
    assert metrics["ece"] == pytest.approx(0.2)
    assert metrics["corrupted_ece"] == pytest.approx(0.3)
