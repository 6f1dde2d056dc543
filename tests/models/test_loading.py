import numpy as np
import pytest

from tests import kit
from tests.numpy_model import build_digit_model
from tfrobust.core.errors import InputError
from tfrobust.core.model import ModelSpec
from tfrobust.data.loading import open_source
from tfrobust.models.loading import load_model
from tfrobust.models.preprocessed import ModelExecutionError

IMAGES, LABELS = kit.load_digits(count=100)


@pytest.fixture
def dataset():
    return open_source((IMAGES, LABELS)).read("test")


def predict_small_batch(images):
    """Passes the batch independence test, which runs 4 images, and fails on the larger validation sample."""
    if len(images) > 16:
        raise RuntimeError("batch too large")
    return build_digit_model().compute_class_scores(images)


def test_opened_backend_is_not_opened_again(dataset):
    backend = build_digit_model()
    model = load_model(ModelSpec(source="missing.keras"), dataset, backend=backend)
    np.testing.assert_allclose(model.compute_class_scores(IMAGES), backend.compute_class_scores(IMAGES))


def test_on_open_can_reject_model(dataset):
    def reject_model(backend):
        raise InputError(f"{backend.info.class_count} classes are too many.")

    with pytest.raises(InputError, match=r"^digits: 10 classes are too many"):
        load_model(ModelSpec(source=build_digit_model(), name="digits"), dataset, on_open=reject_model)


def test_execution_error_during_validation_raises_by_default(dataset):
    with pytest.raises(ModelExecutionError, match=r"^digits: .*batch too large"):
        load_model(ModelSpec(source=predict_small_batch, name="digits"), dataset)


def test_allow_failure_stores_execution_error(dataset):
    assert "batch too large" in load_model(ModelSpec(source=predict_small_batch), dataset, allow_failure=True).failure
