import numpy as np
import pytest
from scipy import special

import tfrobust
from tests import kit
from tests.numpy_model import NumpyModel, build_digit_model
from tfrobust.models.ensemble import build_ensemble
from tfrobust.models.preprocessed import PreprocessedModel


def test_ensemble_averages_probabilities():
    models = [build_digit_model(0), build_digit_model(1)]
    images, labels = kit.load_digits()
    report = tfrobust.check(models, (images, labels), ensemble=True, ood=kit.load_clothes(), **kit.SMALL_SAMPLE_OPTIONS)
    entry = report.models["ensemble"]
    probabilities = np.mean([special.softmax(model.compute_class_scores(images), 1) for model in models], axis=0)
    expected_nll = -np.log(probabilities[np.arange(len(labels)), labels]).mean()
    assert kit.get_metric_values(entry)["nll"] == pytest.approx(expected_nll, rel=1e-4)
    assert entry["ood"]["headline"] == "mutual_information"
    assert "radius_l2" in entry["metrics"]


def test_two_class_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    model = build_ensemble([PreprocessedModel(NumpyModel(rng.normal(size=(4, 2)), shape=(2, 2, 1))) for _ in range(3)])
    image = rng.random((1, 2, 2, 1))
    steps = 1e-5 * np.eye(4).reshape(4, 2, 2, 1)
    expected = (model.compute_class_scores(image + steps) - model.compute_class_scores(image)) @ [1e5, -1e5]
    assert model.compute_margin_gradient(image, [0], [1])[1].ravel() == pytest.approx(expected, abs=1e-3)


def test_members_with_different_heads_raise():
    models = [build_digit_model(), build_digit_model(head="sigmoid")]
    with pytest.raises(tfrobust.InputError, match="same head"):
        tfrobust.check(models, kit.load_digits(), ensemble=True, **kit.FAST_CHECK_OPTIONS)
