import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tfrobust.experiments.indices import compute_correlations, compute_spearman, evaluate_claims


def list_verdicts(models):
    return [claim.holds for claim in evaluate_claims(pd.DataFrame(compute_correlations(models)))]


def test_spearman_matches_scipy():
    x, y = np.random.default_rng(0).integers(9, size=(2, 40))
    correlation, low, high = compute_spearman(x, x + y)
    assert correlation == pytest.approx(stats.spearmanr(x, x + y).statistic)
    assert 0 < low < correlation < high < 1


@pytest.mark.parametrize("sign", [1, -1])
def test_claims_on_synthetic_models_with_a_known_order(sign):
    """Robustness increases with the rank of a model. σ/μ decreases with it if `sign` is 1, and otherwise increases."""
    rank = np.arange(24.0)
    noise = np.tile([0.0, 1], 12)
    columns = dict.fromkeys(("radius_l2", "radius_linf", "coverage_dispersion", "mean_confidence", "accuracy"), rank)
    columns |= {"coverage_cv": -sign * rank, "margin_l2": rank + 2 * noise, "margin_linf": rank}
    models = pd.DataFrame(columns | {"dataset": "d", "network": "cnn1", "width": 64, "corruption_accuracy": rank})
    assert list_verdicts(models) == [sign > 0, sign > 0, True, True]
    assert list_verdicts(models.assign(corruption_accuracy=noise)) == [False, False, True, False]
