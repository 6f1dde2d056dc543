"""OOD scores and metrics against scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from scipy import special, stats
from sklearn import metrics
from sklearn.covariance import LedoitWolf
from sklearn.metrics.pairwise import cosine_distances

from tests.metrics.simulation import RNG_STRATEGY, measure_interval_coverage
from tfrobust.core.heads import HEADS
from tfrobust.metrics import ood

SOFTMAX = HEADS["softmax"]


@given(RNG_STRATEGY)
def test_auroc_matches_scikit_learn_with_ties(rng):
    positive_scores = rng.integers(3, 12, 40)
    negative_scores = rng.integers(8, size=25)
    expected = metrics.roc_auc_score([1] * 40 + [0] * 25, np.r_[positive_scores, negative_scores])
    assert ood.estimate_auroc(positive_scores, negative_scores).value == pytest.approx(expected)


def test_fpr95_treats_in_distribution_as_positive():
    assert ood.estimate_fpr95(np.arange(1, 21), np.array([0] * 8 + [5, 15])).value == pytest.approx(0.2)


def test_logit_scores_match_scipy():
    logits = np.array([[[2.0, 0, -1]], [[0, 1, 3]]])
    probabilities = special.softmax(logits, -1)[:, 0]
    entropy = stats.entropy(probabilities.mean(0))
    scores = ood.compute_logit_scores(SOFTMAX, logits)
    assert scores["entropy"] == pytest.approx(-entropy)
    assert scores["mutual_information"] == pytest.approx(stats.entropy(probabilities, axis=1).mean() - entropy)
    assert ood.compute_logit_scores(SOFTMAX, logits[:1])["energy"] == pytest.approx(special.logsumexp(logits[0]))


def test_embedding_distances_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=4000)
    embeddings = (rng.normal(size=(4000, 6)) @ rng.normal(size=(6, 6)) + 4 * np.eye(6)[labels]).astype(np.float32)
    queries = embeddings[:20] + rng.normal(0, 0.1, (20, 6)).astype(np.float32)
    scores = ood.EmbeddingIndex(embeddings, labels).compute_scores(queries)
    assert -scores["nearest_neighbour"] == pytest.approx(cosine_distances(queries, embeddings).min(1), abs=1e-5)
    class_means = np.array([embeddings[labels == label].mean(0) for label in range(3)])
    covariance = LedoitWolf(assume_centered=True).fit(embeddings - class_means[labels])
    expected = np.min([covariance.mahalanobis(queries - mean) for mean in class_means], axis=0)
    assert -scores["mahalanobis"] == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("separation", [1.5, 4])
def test_auroc_and_fpr95_interval_coverage(separation):
    def draw_scores(rng):
        return rng.normal(separation, 1, 1000), rng.normal(size=200)

    true_auroc = special.ndtr(separation / 2**0.5)
    true_fpr95 = special.ndtr(1.6449 - separation)
    assert measure_interval_coverage(true_auroc, lambda rng: ood.estimate_auroc(*draw_scores(rng))) >= 0.93
    assert measure_interval_coverage(true_fpr95, lambda rng: ood.estimate_fpr95(*draw_scores(rng))) >= 0.93
