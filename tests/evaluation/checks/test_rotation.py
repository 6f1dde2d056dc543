"""The rotation check against SciPy's rotation."""

import numpy as np
import pytest
from scipy import ndimage, special

from tests import kit
from tests.numpy_model import build_digit_model, run_check
from tfrobust.evaluation.checks.rotation import CHECK


def test_confidence_by_angle_matches_scipy_rotation():
    images, labels = kit.load_digits(count=12)
    model = build_digit_model()
    batches = [
        ndimage.rotate(images, angle, axes=(2, 1), reshape=False, order=1, mode="nearest")
        for angle in range(0, 360, 15)
    ]
    probabilities = np.array([special.softmax(model.compute_class_scores(batch), 1) for batch in batches])
    result = run_check(CHECK, model, (images, labels), rotation_image=5)
    expected = np.mean(probabilities.max(2) - (probabilities.argmax(2) == labels))
    assert result.estimates["rotation_overconfidence"].value == pytest.approx(expected, abs=1e-3)
    confidence_curve = result.details["rotation"]["image"]["confidence"]
    assert confidence_curve[:-1:3] == pytest.approx(probabilities[:, 5].max(1), abs=1e-3)
