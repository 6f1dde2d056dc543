"""Opens and compares models in the tests of the backends."""

import numpy as np
import pytest
from scipy import special

from tests import kit
from tfrobust.backends.dispatch import DataInfo, open_model
from tfrobust.core.errors import InputError
from tfrobust.core.model import ModelSpec
from tfrobust.core.preprocessing import Preprocessing

IMAGES, LABELS = kit.load_digits(count=40)
DIGITS = DataInfo((28, 28), 1, lambda shape: np.resize(IMAGES[:8], (8, *shape)))
PHOTOS = DataInfo(None, 3)


def open_test_model(source, data=DIGITS, preprocessing=None, **options):
    """Opens `source`. `preprocessing` is a dict of `Preprocessing` fields, and `options` are `ModelSpec` fields."""
    return open_model(ModelSpec(source=source, preprocessing=Preprocessing(**preprocessing or {}), **options), data)


def predict_probabilities(model, images=IMAGES):
    return special.softmax(model.forward(images)[0].astype(float), axis=2).mean(axis=0)


def compute_gradient(model, images=IMAGES):
    """Returns the gradient of score 0 minus score 1 with respect to `images`."""
    return model.compute_margin_gradient(images, np.zeros(len(images), int), np.ones(len(images), int))[1]


def assert_close(actual, expected, tolerance=1e-4):
    """Asserts that `actual` is within `tolerance` times the largest magnitude in `expected`."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def get_open_error(source, data=DIGITS, **options):
    """Returns the message of the `InputError` that opening `source` raises."""
    with pytest.raises(InputError) as error_info:
        open_test_model(source, data, **options)
    return error_info.value.message


def save_function(path, function, model=None, spec=None, **options):
    """Saves `function` as a SavedModel with the variables of the Keras `model`. `spec` defaults to digit images."""
    import tensorflow as tf

    module = tf.Module()
    module.weights = [variable.value for variable in model.variables] if model else []
    module.serve = tf.function(function, [spec or tf.TensorSpec([None, 28, 28, 1])], autograph=False, **options)
    tf.saved_model.save(module, str(path), module.serve)
    return path
