import numpy as np
import pytest
from hypothesis import given
from scipy import special
from sklearn.metrics import roc_auc_score

from tests.metrics.simulation import RNG_STRATEGY
from tfrobust.metrics.chance import compute_macro_roc_auc
from tfrobust.metrics.validity import find_roc_auc_validity_issues

LABELS = (np.arange(2000) < 120).astype(int)


def make_log_probabilities(separation, bias):
    log_odds = np.random.default_rng(0).normal(size=len(LABELS)) + separation * LABELS + bias
    return special.log_softmax(np.column_stack([np.zeros(len(LABELS)), log_odds]), axis=1)


@given(RNG_STRATEGY)
def test_macro_roc_auc_matches_scikit_learn(rng):
    y_true = np.arange(60) % 4
    probabilities = rng.dirichlet(np.ones(4), 9)[rng.integers(9, size=60)]
    expected = roc_auc_score(y_true, probabilities, multi_class="ovr")
    assert compute_macro_roc_auc(y_true, np.log(probabilities)) == pytest.approx(expected)


@pytest.mark.parametrize("bias", [-10, -200])
def test_model_that_ranks_a_class_and_never_predicts_it_is_valid(bias):
    assert find_roc_auc_validity_issues(LABELS, make_log_probabilities(2, bias)) == ()


@pytest.mark.parametrize("separation", [0, -2])
def test_uninformative_or_inverted_scores_are_at_chance(separation):
    [issue] = find_roc_auc_validity_issues(LABELS, make_log_probabilities(separation, 0))
    assert issue.kind == "at_chance"
