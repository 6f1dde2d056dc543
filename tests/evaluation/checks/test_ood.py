"""The OOD check against scikit-learn."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics
from sklearn.metrics.pairwise import cosine_distances

from tests import kit
from tests.numpy_model import build_digit_model, run_check
from tfrobust.evaluation.checks.ood import CHECK

IMAGES, LABELS = kit.load_digits()


def test_nearest_neighbor_auroc_matches_scikit_learn_without_reference_images():
    model = build_digit_model()
    ood_images = kit.load_clothes()
    train_images, train_labels = kit.load_digits("train", 500)
    training = np.concatenate([train_images, IMAGES[:50]]), np.concatenate([train_labels, LABELS[:50]])
    result = run_check(CHECK, model, (training, (IMAGES, LABELS)), ood=ood_images)
    queries = model.compute_features(np.concatenate([IMAGES[50:], ood_images]))
    distances = cosine_distances(queries, model.compute_features(training[0])).min(1)
    expected_auroc = metrics.roc_auc_score([0] * 250 + [1] * 200, distances)
    assert result.details["ood"]["known_images"] == 250
    assert result.estimates["ood_auroc"].value == pytest.approx(expected_auroc, abs=1e-3)
    [set_details] = result.details["ood"]["sets"].values()
    assert set(set_details["scores"]) == {"confidence", "entropy", "energy", "nearest_neighbour", "mahalanobis"}
    max_confidence = special.softmax(model.compute_class_scores(ood_images), 1).max()
    assert max(set_details["surest"][0]["confidences"]) == pytest.approx(max_confidence, abs=1e-5)


def test_reference_from_test_split_is_disjoint_from_scored_images():
    result = run_check(CHECK, build_digit_model(), ood=kit.load_digits("train", 300)[0])
    assert result.details["ood"]["known_images"] == 150
    assert result.estimates["ood_auroc"].value == pytest.approx(0.5, abs=0.1)  # With overlap, it would be 1.


def test_ood_images_have_independent_pixel_range():
    images, labels = kit.load_digits(count=600)

    def compute_auroc(ood_images, **settings):
        dataset = images[:300] * 2 - 1, labels[:300]
        result = run_check(CHECK, build_digit_model(), dataset, ood=ood_images, data_range=(-1, 1), **settings)
        return result.estimates["ood_auroc"].value

    expected = compute_auroc(images[300:] * 2 - 1)
    assert expected == pytest.approx(0.5, abs=0.1)
    assert compute_auroc(images[300:]) == pytest.approx(expected, abs=1e-3)
    assert compute_auroc(images[300:] * 100, ood_range=(0, 100)) == pytest.approx(expected, abs=1e-3)
