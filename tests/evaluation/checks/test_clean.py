"""The clean check against scikit-learn."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from tests import kit
from tests.numpy_model import build_digit_model, fit_numpy_model, run_check
from tfrobust.core.results import estimate_metrics, take_rows
from tfrobust.evaluation.checks.clean import CHECK

IMAGES, LABELS = kit.load_digits()


def test_multiclass_metrics_match_scikit_learn():
    model = build_digit_model()
    estimates = run_check(CHECK, model).estimates
    probabilities = special.softmax(model.compute_class_scores(IMAGES), 1)
    y_pred = probabilities.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(LABELS, y_pred),
        "top5_accuracy": metrics.top_k_accuracy_score(LABELS, probabilities, k=5),
        "worst_class_accuracy": metrics.recall_score(LABELS, y_pred, average=None).min(),
        "macro_f1": metrics.f1_score(LABELS, y_pred, average="macro"),
        "nll": -np.log(probabilities[np.arange(len(LABELS)), LABELS]).mean(),
    }
    assert {key: estimates[key].value for key in expected} == pytest.approx(expected, rel=1e-5)
    assert "roc_auc" not in estimates


@pytest.fixture(scope="module")
def binary_model():
    images, labels = kit.load_digits("train", 600)
    return fit_numpy_model(images, labels % 2, steps=20)


def test_binary_model_has_roc_auc_and_no_top5_accuracy(binary_model):
    estimates = run_check(CHECK, binary_model, (IMAGES, LABELS % 2)).estimates
    expected = metrics.roc_auc_score(LABELS % 2, np.diff(binary_model.compute_class_scores(IMAGES))[:, 0])
    assert estimates["roc_auc"].value == pytest.approx(expected)
    assert "top5_accuracy" not in estimates


def test_metrics_on_rows_of_one_class(binary_model):
    table = run_check(CHECK, binary_model, (IMAGES, LABELS % 2)).table
    estimates = estimate_metrics(CHECK.metrics, take_rows(table, table["label"] == 1))
    expected_recall = metrics.recall_score(LABELS % 2, binary_model.compute_class_scores(IMAGES).argmax(1))
    assert estimates["accuracy"].value == pytest.approx(expected_recall)
    assert "roc_auc" not in estimates
