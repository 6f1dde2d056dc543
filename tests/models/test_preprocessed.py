import numpy as np
import pytest

from tests.numpy_model import NumpyModel
from tfrobust.core.errors import NotFiniteError
from tfrobust.core.preprocessing import Preprocessing
from tfrobust.models.preprocessed import PreprocessedModel


def test_gradient_through_normalization_matches_finite_differences():
    rng = np.random.default_rng(0)
    preprocessing = Preprocessing(range=(0, 255), mean=(100, 110, 120), std=(50, 60, 70), channel_order="bgr")
    model = PreprocessedModel(NumpyModel(rng.normal(size=(12, 2)), shape=(2, 2, 3)), preprocessing)
    image = rng.random((1, 2, 2, 3), np.float32)
    steps = np.eye(12, dtype=np.float32).reshape(12, 2, 2, 3)
    expected = (model.compute_class_scores(image + steps) - model.compute_class_scores(image)) @ [1, -1]
    assert model.compute_margin_gradient(image, [0], [1])[1].ravel() == pytest.approx(expected, abs=1e-3)


def test_non_finite_logits_raise():
    with pytest.raises(NotFiniteError):
        PreprocessedModel(NumpyModel(np.full((1, 2), np.nan), shape=(1, 1, 1))).forward(np.ones((1, 1, 1, 1)))
