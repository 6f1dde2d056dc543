"""Compares models that need lowered operations with Keras's own results. Run in a subprocess, with oneDNN on or off."""

import json
import tempfile
from functools import partial
from pathlib import Path

import tfrobust  # isort: skip (it configures TensorFlow's logging)

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.backends.models import compute_gradient, open_test_model, save_function
from tfrobust.backends.inputs import DataInfo
from tfrobust.backends.served_model import open_export

IMAGES = np.random.default_rng(0).random((120, 8, 12, 3), np.float32)
DATA = DataInfo((8, 12), 3)


def create_layer_stacks(data_format):
    """Layer stacks for 8×12 images with 4 channels."""
    conv1d, conv2d, conv3d = (
        partial(layer, padding="same", activation="tanh", bias_initializer="normal", data_format=data_format)
        for layer in (layers.Conv1D, layers.Conv2D, layers.Conv3D)
    )
    options = {"padding": "same", "data_format": data_format}

    def reshape(*spatial_shape):
        return layers.Reshape((4, *spatial_shape) if data_format == "channels_first" else (*spatial_shape, 4))

    return {
        "1d": [
            reshape(96),
            conv1d(8, 3, groups=4),
            conv1d(8, 3, strides=2, groups=8),
            conv1d(4, 3, dilation_rate=2, groups=2),
            layers.Conv1DTranspose(4, 3, strides=2, **options),
            layers.DepthwiseConv1D(3, **options),
            layers.MaxPooling1D(2, **options),
        ],
        "2d": [
            conv2d(8, 3, groups=4),
            layers.BatchNormalization(1 if data_format == "channels_first" else -1, beta_initializer="normal"),
            conv2d(8, (3, 5), dilation_rate=2, groups=8),
            conv2d(8, 3, strides=2, groups=8),
            layers.Conv2DTranspose(6, 3, strides=(2, 1), **options),
            conv2d(4, 3, strides=(2, 1), groups=2),
            layers.SeparableConv2D(4, 3, **options),
            layers.AveragePooling2D((1, 2), **options),
        ],
        "3d": [
            reshape(2, 4, 12),
            conv3d(8, 2, groups=4),
            conv3d(4, 2, strides=(1, 2, 3), groups=2),
            layers.Conv3DTranspose(3, 2, strides=(1, 2, 1), **options),
            layers.MaxPooling3D((1, 2, 2), **options),
        ],
    }


def build_model(body, data_format):
    shape = (3, 8, 12) if data_format == "channels_first" else (8, 12, 3)
    stem = layers.Conv2D(4, 1, data_format=data_format)
    return keras.Sequential([keras.Input(shape), stem, *body, layers.Flatten(), layers.Dense(3)])


def measure_error(actual, expected):
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def compare_with_xla(source, function):
    """Relative errors of the opened `source` against `function` of channels-last images, compiled by XLA."""

    @tf.function(jit_compile=True, autograph=False)
    def compute_expected(images):
        logits = function(images)
        return logits, tf.gradients(logits[:, 0] - logits[:, 1], images)[0]

    logits, gradients = compute_expected(IMAGES[:4])
    model = open_test_model(source, DATA)
    errors = (
        measure_error(model.compute_class_scores(IMAGES[:4]), logits),
        measure_error(compute_gradient(model, IMAGES[:4]), gradients),
    )
    return dict(zip(("logits", "gradient"), errors, strict=True))


def call_keras(model, images):
    return model(tf.transpose(images, [0, 3, 1, 2]) if model.input_shape[1] == 3 else images)


def predict_with_xla(model):
    return tf.function(partial(call_keras, model), jit_compile=True, autograph=False)(IMAGES).numpy()


def apply_raw_operations(images):
    """Channels-first operations as a SavedModel from a GPU holds them, with a grouped convolution in a loop."""
    kernel = np.random.default_rng(0).normal(0, 0.3, (3, 3, 1, 6)).astype(np.float32)
    maps = tf.transpose(images, [0, 3, 1, 2])
    maps = tf.nn.conv2d(maps, kernel, 1, [[0, 0], [0, 0], [2, 0], [1, 1]], "NCHW")
    maps = tf.nn.conv2d_transpose(maps, kernel, tf.shape(tf.transpose(images, [0, 3, 1, 2])), 1, "SAME", "NCHW")
    maps = tf.nn.depthwise_conv2d(maps, kernel.reshape(3, 3, 3, 2), [1] * 4, "SAME", "NCHW")
    maps = tf.nn.bias_add(maps, kernel[0, 0, 0], "NCHW")
    maps = tf.compat.v1.nn.fused_batch_norm(maps, *np.abs(kernel[:2, :2].reshape(4, 6)), 1e-3, "NCHW", False)[0]
    _, maps = tf.while_loop(
        lambda step, _: step < 2,
        lambda step, maps: (step + 1, tf.tanh(tf.nn.conv2d(maps, kernel, 1, "SAME", "NCHW"))),
        (tf.constant(0), maps),
        maximum_iterations=2,
    )
    maps = tf.nn.avg_pool2d(tf.nn.max_pool2d(maps, (1, 2), (1, 2), "VALID", "NCHW"), 2, 2, "VALID", "NCHW")
    return tf.reduce_sum(maps, [2, 3])


def measure_export_error(model, directory, export_format):
    logits = predict_with_xla(model)
    options = {"format": export_format, "input_range": (0, 1), "max_error": 0.5, "quiet": True}
    tfrobust.export(model, (IMAGES, logits.argmax(axis=1)), directory / export_format, **options)
    return measure_error(open_export(directory / export_format).decide(IMAGES)["logits"], logits)


def print_errors():
    keras.utils.set_random_seed(0)
    errors = {}
    for data_format in ("channels_last", "channels_first"):
        for name, body in create_layer_stacks(data_format).items():
            model = build_model(body, data_format)
            errors[f"{data_format}_{name}"] = compare_with_xla(model, partial(call_keras, model))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        path = save_function(directory / "raw", apply_raw_operations, spec=tf.TensorSpec([None, 8, 12, 3]))
        errors["saved_model"] = compare_with_xla(path, apply_raw_operations)
        model = build_model(create_layer_stacks("channels_first")["2d"], "channels_first")
        model.layers[-1].bias.assign(-predict_with_xla(model).mean(axis=0))  # Balances the classes.
        errors["export"] = {name: measure_export_error(model, directory, name) for name in ("saved_model", "tflite")}
    print(json.dumps(errors))
