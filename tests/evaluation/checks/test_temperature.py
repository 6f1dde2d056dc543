"""The temperature check: its value, and the images that it is fitted on."""

import math

import numpy as np
import pytest
from scipy import special

from tests import kit
from tests.numpy_model import NumpyModel, build_digit_model, run_check
from tfrobust.evaluation.checks.temperature import CHECK

IMAGES, LABELS = kit.load_digits()


@pytest.mark.parametrize(
    ("labels", "expected", "is_at_bound"),
    [([0, 0, 0, 1], 2 / math.log(3), False), ([1, 1, 1, 0], 20, True), ([0] * 4, 0.05, True)],
)
def test_temperature_is_fitted_on_validation_data(labels, expected, is_at_bound):
    model = NumpyModel([[2, 0]] * 4 + [[3, 0], [1, 0]], shape=(2, 3, 1))
    images = np.eye(6).reshape(6, 2, 3, 1)
    result = run_check(CHECK, model, (images[4:], [0, 1]), validation=(images[:4], labels))
    expected_nll = -special.log_softmax(np.array([[3, 0], [1, 0]]) / expected, 1).diagonal().mean()
    assert result.details["temperature"]["value"] == pytest.approx(expected)
    assert result.estimates["nll_calibrated"].value == pytest.approx(expected_nll, rel=1e-5)
    assert result.details["temperature"]["at_bound"] == is_at_bound
    assert ("bound" in " ".join(result.notes)) == is_at_bound


@pytest.mark.parametrize(
    ("validation", "expected_source", "has_note"),
    [
        (None, "each half of the test images, for the other half", False),
        ((IMAGES, LABELS), "each half of the test images, for the other half", True),
        (kit.load_digits(count=500), "200 validation images", False),
    ],
    ids=["no validation data", "full overlap", "partial overlap"],
)
def test_temperature_is_not_fitted_on_scored_images(validation, expected_source, has_note):
    result = run_check(CHECK, build_digit_model(), validation=validation)
    assert result.details["temperature"]["fitted_on"] == expected_source
    assert ("not fitted on them" in " ".join(result.notes)) == has_note


def test_cross_fitting_is_invariant_to_logit_scale_and_image_order():
    model = build_digit_model()
    expected = run_check(CHECK, model)
    scaled = run_check(
        CHECK, model.replace(weights=5 * model.weights, bias=5 * model.bias), (IMAGES[::-1], LABELS[::-1])
    )
    expected_temperature = 5 * expected.details["temperature"]["value"]
    assert scaled.details["temperature"]["value"] == pytest.approx(expected_temperature, rel=1e-3)
    assert scaled.estimates["nll_calibrated"] == pytest.approx(expected.estimates["nll_calibrated"], rel=1e-3)
