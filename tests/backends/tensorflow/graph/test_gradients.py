import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfrobust
from tests import kit
from tests.backends.models import IMAGES, assert_close, compute_gradient, open_test_model

# Each is the identity on images whose pixels are multiples of 1/255.
GRADIENT_MASKS = {
    "stop": tf.stop_gradient,
    "round": lambda x: tf.round(x * 255) / 255,
    "floor division": lambda x: (x * 510 + 1) // 2 / 255,
    "uint8": lambda x: tf.cast(tf.cast(x * 255 + 0.5, tf.uint8), tf.float32) / 255,
    "integers": lambda x: tf.cast((tf.cast(x * 255 + 0.5, tf.int32)[:, ::-1] * 4 + 1)[:, ::-1] // 4, tf.float32) / 255,
    "resized bytes": lambda x: tf.image.resize(tf.cast(x * 255 + 0.5, tf.uint8), (28, 28)) / 255,
    "straight-through": lambda x: x + tf.stop_gradient(tf.round(x * 255) / 255 - x),
}


def prepend_function(build_clone, function):
    return build_clone(keras, [layers.Lambda(function, output_shape=(28, 28, 1))])


@pytest.mark.parametrize("name", GRADIENT_MASKS)
def test_masked_gradient_equals_unmasked_gradient(name, build_clone, reference_outputs):
    model = open_test_model(prepend_function(build_clone, GRADIENT_MASKS[name]))
    scores, actual_gradient = model.compute_margin_gradient(
        IMAGES, np.zeros(len(IMAGES), int), np.ones(len(IMAGES), int)
    )
    assert_close(scores, reference_outputs.logits)
    assert_close(actual_gradient, reference_outputs.gradient)
    assert model.info.rounds_values == (name != "stop")
    assert not model.info.no_gradient_reason


def test_straight_through_scores_stay_rounded(build_clone):
    keras_model = prepend_function(build_clone, lambda x: tf.cast(tf.cast(x * 3, tf.uint8), tf.float32) / 3)
    model = open_test_model(keras_model)
    scores, _ = model.compute_margin_gradient(IMAGES, np.zeros(len(IMAGES), int), np.ones(len(IMAGES), int))
    assert_close(keras.ops.softmax(scores), keras_model(IMAGES))


def test_threshold_op_is_reported_as_nondifferentiable(build_clone):
    model = open_test_model(prepend_function(build_clone, lambda x: tf.cast(x > 0.5, tf.float32)))
    assert "Greater" in model.info.no_gradient_reason
    assert not compute_gradient(model).any()


def resize_by_area(images):
    """The identity on 28×28 images, by an op that has no registered gradient."""
    return tf.image.resize(images, (28, 28), "area")


def apply_in_loop(function, images):
    return tf.map_fn(lambda image: function(image[None])[0], images)


@pytest.mark.parametrize(
    ("function", "op_type"),
    [
        (lambda x: (x + resize_by_area(x)) / 2, "ResizeArea"),
        (lambda x: apply_in_loop(resize_by_area, x), "ResizeArea"),
        (lambda x: tf.cond(tf.shape(x)[0] > 0, lambda: resize_by_area(x), lambda: x), "ResizeArea"),
        (lambda x: tf.raw_ops.PreventGradient(input=x), "PreventGradient"),
    ],
    ids=["side branch", "loop", "conditional", "prevented"],
)
def test_op_that_fails_backpropagation_is_reported(function, op_type, build_clone):
    info = open_test_model(prepend_function(build_clone, function)).info
    assert info.no_gradient_reason == f"the images pass through {op_type}, which has no gradient"


def test_unregistered_gradient_that_backpropagation_never_reaches_is_ignored(build_clone, reference_outputs):
    model = open_test_model(prepend_function(build_clone, lambda x: x * tf.cast(resize_by_area(x) > -1, tf.float32)))
    assert model.info.no_gradient_reason is None
    assert_close(compute_gradient(model), reference_outputs.gradient)


def test_no_radius_is_reported_if_backpropagation_fails(build_clone):
    model = prepend_function(build_clone, lambda x: (x + resize_by_area(x)) / 2)
    options = {"checks": "radius", "radius_images": 8, "input_range": (0, 1), "quiet": True}
    assert "radius_l2" not in tfrobust.check(model, kit.load_digits(count=60), **options).to_frame()


def test_gradient_masking_does_not_increase_radius(build_clone):
    models = {"plain": build_clone()} | {
        name: prepend_function(build_clone, GRADIENT_MASKS[name]) for name in ("stop", "uint8")
    }
    options = {"checks": "radius", "radius_images": 24, "input_range": (0, 1), "quiet": True}
    radii = tfrobust.check(models, kit.load_digits(count=60), **options).to_frame()["radius_l2"]
    assert radii["stop"] == pytest.approx(radii["plain"], rel=1e-3)
    assert radii["uint8"] == pytest.approx(radii["plain"], rel=0.1)
