"""Logits and penultimate activations, compared with calling a model's layers directly."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfrobust
from tests.backends.models import (
    IMAGES,
    assert_close,
    get_open_error,
    open_test_model,
    predict_probabilities,
    save_function,
)
from tfrobust.backends.dispatch import DataInfo

NOISE = np.random.default_rng(0).normal(0, 3, (6, 4, 4, 1)).astype(np.float32)
SMALL_DATA = DataInfo((4, 4), 1)


def assert_outputs_equal(model, activations, logits, images=IMAGES):
    actual_logits, features = model.forward(images)
    assert_close(actual_logits[0], logits)
    assert_close(features, np.reshape(activations, (len(images), -1)))
    assert model.info.features.width == features.shape[1]


def build_sequential(*model_layers, shape=(28, 28, 1)):
    return keras.Sequential([keras.Input(shape), *model_layers])


def create_batch_norm():
    return layers.BatchNormalization(beta_initializer=keras.initializers.Constant(-0.3))


def create_convolution(**options):
    return layers.Conv2D(
        6, 5, strides=3, name="penultimate", bias_initializer=keras.initializers.Constant(-0.05), **options
    )


def create_hidden_layers(activation="relu"):
    return [layers.Flatten(), layers.Dense(20, activation=activation, name="penultimate")]


# The layers up to the penultimate activations, those from there to the logits, and those after the logits.
ARCHITECTURES = {
    "dropout": lambda: (create_hidden_layers(), [layers.Dropout(0.5), layers.Dense(10)], []),
    "batch norm": lambda: (create_hidden_layers(), [create_batch_norm(), layers.Dense(10)], [layers.Softmax()]),
    "layer norm": lambda: (create_hidden_layers("gelu"), [layers.LayerNormalization(), layers.Dense(10)], []),
    "linear bottleneck": lambda: (
        create_hidden_layers("swish"),
        [layers.Dense(5), layers.Dense(10)],
        [layers.Activation("softmax")],
    ),
    "log softmax": lambda: (create_hidden_layers("tanh"), [layers.Dense(10)], [layers.Activation("log_softmax")]),
    "pool and flatten": lambda: (
        [create_convolution(activation="relu"), layers.MaxPooling2D()],
        [layers.Flatten(), layers.Dense(10)],
        [],
    ),
    "upsampling": lambda: (
        [create_convolution(activation="relu"), layers.UpSampling2D()],
        [layers.Flatten(), layers.Dense(10)],
        [],
    ),
    "convolutional head": lambda: (
        [create_convolution(activation="relu")],
        [layers.Conv2D(10, 1), layers.GlobalAveragePooling2D()],
        [layers.Softmax()],
    ),
    "recurrent": lambda: ([layers.Reshape((28, 28)), layers.LSTM(12, name="penultimate")], [layers.Dense(10)], []),
    "nested": lambda: (
        [keras.Sequential(create_hidden_layers())],
        [keras.Sequential([layers.Dropout(0.1), layers.Dense(10)])],
        [],
    ),
}


def apply_layers(model_layers, x):
    for layer in model_layers:
        x = layer(x)
    return x


class Subclassed(keras.Model):
    def __init__(self, model_layers):
        super().__init__()
        self.model_layers = model_layers

    def call(self, x):
        return apply_layers(self.model_layers, x)


@pytest.mark.parametrize("style", ["sequential", "subclassed"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_match_direct_layer_calls(name, style):
    keras.utils.set_random_seed(0)
    body, head, output_layers = ARCHITECTURES[name]()
    model = (Subclassed if style == "subclassed" else lambda model_layers: build_sequential(*model_layers))(
        body + head + output_layers
    )
    model(IMAGES[:1])
    opened_model = open_test_model(model)
    activations = apply_layers(body, IMAGES)
    assert_outputs_equal(opened_model, activations, apply_layers(head, activations))
    assert opened_model.info.features.name == "penultimate"


NOT_ACTIVATIONS = ("get", "serialize", "deserialize", "linear", "threshold", "glu")
ACTIVATIONS = [name for name in dir(keras.activations) if not name.startswith("_") and name not in NOT_ACTIVATIONS]
ALWAYS_POSITIVE = ("exponential", "sigmoid", "softmax", "softplus", "squareplus")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_all_keras_activations_are_detected(name):
    body = [layers.Flatten(), layers.Dense(8, "relu"), layers.Dense(8), layers.Activation(name)]
    model = build_sequential(*body, layers.Dense(3), shape=(4, 4, 1))
    opened_model = open_test_model(model, SMALL_DATA)
    assert_outputs_equal(opened_model, apply_layers(body, NOISE), model(NOISE), NOISE)
    assert opened_model.info.features.always_positive == (name in ALWAYS_POSITIVE)


OUTPUT_FUNCTIONS = {
    "sparsemax": layers.Activation("sparsemax"),
    "exp of log softmax": lambda z: ops.exp(ops.log_softmax(z)),
    "two axes": lambda z: layers.Flatten()(layers.Softmax(axis=[1, 2])(layers.Reshape((5, 1))(z))),
    "channels first": lambda z: layers.Softmax(axis=1)(layers.Reshape((5, 1, 1))(z)),
    "manual softmax": lambda z: ops.exp(z) / (ops.sum(ops.exp(z), axis=-1, keepdims=True) + 1e-9),
    "merged classes": lambda z: ops.matmul(ops.softmax(z), np.eye(3, dtype="float32")[[0, 1, 2, 0, 1]]),
    "reordered": lambda z: ops.take(ops.softmax(z), [4, 3, 2, 1, 0], axis=1),
    "averaged": lambda z: (ops.softmax(z) + ops.softmax(2 * z)) / 2,
}


@pytest.mark.parametrize("name", OUTPUT_FUNCTIONS)
def test_probabilities_are_never_read_as_logits(name):
    images = keras.Input((4, 4, 1))
    model = keras.Model(
        images, OUTPUT_FUNCTIONS[name](layers.Dense(5)(layers.Dense(8, "relu")(layers.Flatten()(images))))
    )
    assert_close(
        predict_probabilities(open_test_model(model, SMALL_DATA), NOISE), np.reshape(model(NOISE), (len(NOISE), -1))
    )


@pytest.mark.parametrize("control_flow", ["loop", "condition"])
def test_softmax_inside_control_flow(control_flow, trained_model, tmp_path):
    def serve(x):
        if control_flow == "loop":
            return tf.map_fn(lambda image: trained_model(image[None])[0], x)
        return tf.cond(tf.shape(x)[0] > 0, lambda: trained_model(x), lambda: tf.zeros([0, 10]))

    model = open_test_model(save_function(tmp_path, serve, trained_model))
    assert_close(predict_probabilities(model), trained_model(IMAGES))
    assert "inside a loop or a conditional" in model.info.no_features_reason


def test_affine_outputs_that_sum_to_one_are_logits():
    model = build_sequential(layers.Flatten(), layers.Dense(2))
    model.set_weights([np.zeros((784, 2)), np.array([0.2, 0.8])])
    assert predict_probabilities(open_test_model(model))[0, 1] == pytest.approx(0.6457, abs=1e-4)


def test_pooling_bypasses_normalization():
    first = create_convolution(activation="relu")
    pool = layers.MaxPooling2D()
    model = build_sequential(first, create_batch_norm(), pool, layers.Flatten(), layers.Dense(10))
    assert_outputs_equal(open_test_model(model), pool(first(IMAGES)), model(IMAGES))


def test_features_of_model_with_flipout_head():
    body = create_hidden_layers()
    model = build_sequential(*body, tfrobust.layers.FlipoutDense(10, train_size=1))
    assert_close(open_test_model(model).forward(IMAGES)[1], apply_layers(body, IMAGES))


def test_features_of_named_layer(trained_model, reference_outputs):
    assert_outputs_equal(
        open_test_model(trained_model, layer="conv"), trained_model.layers[0](IMAGES), reference_outputs.logits
    )
    assert "Did you mean 'hidden'" in get_open_error(trained_model, layer="hiden")


def test_one_sigmoid_unit_means_two_classes():
    model = build_sequential(*create_hidden_layers(), layers.Dense(1, activation="sigmoid"))
    positive_probability = model(IMAGES).numpy()
    assert_close(
        predict_probabilities(open_test_model(model)), np.hstack([1 - positive_probability, positive_probability])
    )


def test_several_sigmoid_units_imply_sigmoid_head():
    assert (
        open_test_model(build_sequential(*create_hidden_layers(), layers.Dense(3, activation="sigmoid"))).info.head
        == "sigmoid"
    )


def test_no_features_without_a_hidden_layer():
    model = open_test_model(build_sequential(layers.Flatten(), layers.Dense(10)))
    assert "no hidden" in model.info.no_features_reason
    assert model.forward(IMAGES)[1] is None
